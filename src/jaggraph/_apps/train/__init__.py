"""The Hydra application `jaggraph-train`."""
