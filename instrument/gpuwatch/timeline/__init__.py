"""Turns what the probes see into steps and phases. All of it runs on the training thread.

probes -> Detector (what is happening) -> Clock (when the device got there) -> Ledger (totals)
"""
