"""Dealings with a Trainer."""
