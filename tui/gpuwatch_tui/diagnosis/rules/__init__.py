"""Each rule takes a `Case`, and gives a `Finding` or None. docs/findings.md explains them."""
