"""Binds a recipe to a schema, which gives each value a type and a domain, and computes those values."""
