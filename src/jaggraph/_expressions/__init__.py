"""The expression language: its parser, its functions, and their values on awkward arrays."""
