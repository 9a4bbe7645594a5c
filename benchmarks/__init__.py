"""What `benchmark.py` times, and the measurements around a step. See docs/performance.md."""
