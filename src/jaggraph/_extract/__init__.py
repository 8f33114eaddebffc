"""A chunk of columns becomes the flat type."""
