"""Serves a trained model: arrays to batches without files, chosen events, and the recipe as JSON."""
