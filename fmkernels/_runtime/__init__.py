"""Runs declared kernels: plans and their cache, autograd, compilers, transforms and shards."""
