"""The `cudrv` command. Each module here adds one subcommand."""

import argparse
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
    args = parser.parse_args(argv)
    try:
        return int(args.func(args))
    except BrokenPipeError:  # as under `| head`; the final flush must not complain either
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, ValueError, OSError) as error:
        print(f"cudrv: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
