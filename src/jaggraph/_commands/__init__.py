"""The `jaggraph` command."""
