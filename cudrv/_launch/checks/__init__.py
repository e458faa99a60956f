"""Launches under check-bounds, check-races and check. `launch` runs a kernel's checked copy, `regions` finds the
memory that it may reach, `reports` words what it found, and `suspicions` warns of what is legal but usually wrong.
"""
