"""Plan -> kernels."""
