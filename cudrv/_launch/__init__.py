"""Kernels and modules, and the plan by which each kernel is launched."""
