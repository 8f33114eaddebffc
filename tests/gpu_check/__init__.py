"""`make gpu-check`: runs jaggraph's CUDA path and checks its results. See docs/development.md."""
