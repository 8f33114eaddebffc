"""Speed and memory, as ratios in one run. See docs/performance.md."""
