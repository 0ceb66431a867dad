"""Benchmarks that run from an installed package: `python -m fmkernels.bench --help`."""
