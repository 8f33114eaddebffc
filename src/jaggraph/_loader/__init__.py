"""Runs the stages ahead of the consumer, in order."""
