"""The operations on one state's memory, in groups that `Residency` puts together.

They speak in spans, and each emits the `op/` event that replays it.
"""
