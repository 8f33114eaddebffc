"""Arguments become validated settings and parsed expressions."""
