"""cudrv against its peers and against the limits. Run `python -m benchmarks` on a GPU."""
