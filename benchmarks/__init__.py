"""Measurements for docs/reference/performance.md. Each runs as `python -m benchmarks.NAME`."""
