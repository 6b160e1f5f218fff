"""Temporary changes to torch modules: hooks, kernels and precision."""
