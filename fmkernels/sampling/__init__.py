"""Samplers: grids, guidance and solvers over one engine, which runs one pass per model call."""
