"""Reading trace files, with no GPU: the summary, the page, Perfetto's format, and replay.

`reader` yields a file's events, and `tracker` follows the memory through them. `summary` adds `time_tracker` and
`findings` to that, `timeline` reduces the same events for the page's `charts`, and `replay` runs an `operation_log`.

A trace is input from outside. `reader` checks every field that the others use, and they take nothing else on trust:
keys may be unknown or repeated, and text is shown only through `printable` and escaping.
"""
