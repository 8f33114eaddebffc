"""The readers of each file format, and those that group rows, join tables and define columns."""
