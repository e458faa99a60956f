"""Call CUDA C++ kernels with plain NumPy arrays."""
