"""Benchmarks: `python -m tools.bench.speed`, and likewise `memory` and `traffic`."""
