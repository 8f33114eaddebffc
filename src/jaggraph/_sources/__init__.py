"""Files become chunks of columns in one normal form."""
