"""The benchmark on one GPU. `python -m tools.bench.gpu` runs it."""
