"""Benchmarks: `python -m tools.bench.speed` and `python -m tools.bench.memory`."""
