"""Interpolation, targets and losses."""
