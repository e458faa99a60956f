"""The `cudrv` command. Each module here adds one subcommand."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from cudrv._cli import cache, demo, embed, info, trace
from cudrv._errors import Error
from cudrv._version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cudrv", description="Call CUDA C++ kernels with plain NumPy arrays.")
    parser.add_argument("--version", action="version", version=f"cudrv {__version__}")
    subparsers = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (info, demo, embed, cache, trace):
        command.add_parser(subparsers)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            args = parser.parse_args(argv)
            return int(args.func(args))
        finally:
            _flush()
    except BrokenPipeError:  # as under `| head`
        return 1
    except (Error, ValueError, OSError, MemoryError) as error:
        print(f"cudrv: {str(error) or type(error).__name__}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _flush() -> None:
    """Fails here, where it can be reported, and not again when the interpreter exits."""
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
