"""A document is a list of blocks, which can be written as text, Markdown or a web page."""
