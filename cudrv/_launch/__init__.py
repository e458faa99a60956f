"""Kernels and modules, launch shapes, and the paths of a launch."""
