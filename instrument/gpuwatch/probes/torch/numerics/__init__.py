"""Watches the loss, the gradients and the loss scale for values that are not finite."""
