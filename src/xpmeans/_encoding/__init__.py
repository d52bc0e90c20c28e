"""Numeric encodings of labels and of table columns."""
