"""The expression language: its parser, its functions, and their values on awkward arrays."""

import jaggraph._expressions.functions  # noqa: F401  # It fills the table in which terms look up functions.
