"""The Hydra configs of `jaggraph-train`."""
