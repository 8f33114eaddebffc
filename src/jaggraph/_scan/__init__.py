"""Passes over the files ahead of training: the index and the fitted statistics."""
