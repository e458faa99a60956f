"""Builds a second copy of a module, in which every access to memory is checked.

The compiler's PTX is rewritten, so one implementation serves a GPU and the simulator. `table` is the memory through
which the host and the checks talk, `bounds` guards accesses, `runtime` is the PTX that the guards call, `races` tells
the simulator's race detector what happens, and `rewrite` puts these together. `program` makes it something to build.
"""
