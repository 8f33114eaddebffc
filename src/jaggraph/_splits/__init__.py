"""The splits of a data module, their held-out rows, and scans over them."""
