"""Which copy of an array is current, and what must move for a call to see it. `residency.Residency` is the way in.

Everything here decides from keys, addresses and sizes. Data is touched only through `Transfer` and the checksums, so
a trace can be replayed without it. The glossary in docs/architecture.md says what holds, pins, leases and ranges are.
"""
