"""The functions and small classes that `cudrv` exports, beside kernels and arrays."""
