"""Which events each batch holds, on integers alone."""
