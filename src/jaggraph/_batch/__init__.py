"""Flat tensors become a PyG batch or a dict of padded tensors."""
