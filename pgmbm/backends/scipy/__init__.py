"""Kernels on numpy and scipy.sparse: complete, readable, and the reference."""
