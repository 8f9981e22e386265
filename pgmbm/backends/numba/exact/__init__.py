"""Fused float64 kernels for exact inference."""
