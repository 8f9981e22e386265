"""Exact inference in plain numpy and the log domain: the reference for the compiled kernels."""
