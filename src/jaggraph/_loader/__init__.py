"""Runs an epoch ahead of the training loop. `epoch.py` has its steps in order."""
