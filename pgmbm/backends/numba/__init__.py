"""Fused, vectorised and threaded kernels, compiled by numba."""
