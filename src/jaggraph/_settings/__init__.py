"""The arguments: checked, parsed into a recipe, and shown."""
