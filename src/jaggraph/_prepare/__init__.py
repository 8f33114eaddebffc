"""Turns the rows of a chunk into events with their tensors: explode, cut, tensors."""
