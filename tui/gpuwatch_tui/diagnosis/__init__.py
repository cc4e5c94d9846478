"""Run state in, findings out. Each rule is a pure function in a file of its own."""
