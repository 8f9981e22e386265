"""The CUDA backend: kernels in CUDA C, which CuPy compiles and launches. See docs/gpu.md."""
