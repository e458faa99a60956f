"""Reading trace files, with no GPU: the summary, the page, Perfetto's format, and replay.

A trace is input from outside. `reader` checks every field that the others use, and they take nothing else on trust:
keys may be unknown or repeated, and text is shown only through `printable` and escaping.
"""
