"""Keeping `torch.compile` from tracing cudrv, so that a launch inside a compiled function is a graph break."""

import sys

_told = False


def keep_out() -> None:
    """Put this package on the compiler's list of those that it runs as they are, beside pandas and the like.

    The compiler may be imported at any time, so the functions by which it can enter a launch begin with this one.
    """
    global _told
    if not _told and (add := getattr(sys.modules.get("torch._dynamo.trace_rules"), "add", None)) is not None:
        add("cudrv")
        _told = True


# What `torch.compiler.disable` marks a function with: the compiler stops tracing there, and lets it run.
vars(keep_out)["_torchdynamo_disable"] = True
