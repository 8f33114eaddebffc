"""Predictions as Parquet that is aligned with the input."""
