"""Turns a chunk of rows into events with their tensors. `pipeline.py` has the steps in order."""
