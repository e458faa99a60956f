"""The CUDA driver: its C interface, the ctypes binding of it, and one device as seen through it."""
