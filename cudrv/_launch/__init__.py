"""Kernels and modules, launch shapes, and the two paths of a launch."""
