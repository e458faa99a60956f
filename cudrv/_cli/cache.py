"""`cudrv cache`: shows and empties the disk cache."""

import argparse

from cudrv import _config
from cudrv._messages import show_bytes


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "cache",
        help="show or empty the cache of compiled kernels",
        description="Show or empty the cache of compiled kernels. CUDRV_CACHE_DIR moves it.",
    )
    parser.add_argument(
        "action",
        nargs="?",
        choices=("info", "clear"),
        default="info",
        help="info (the default) shows its place and size; clear removes cudrv's own files from it",
    )
    parser.set_defaults(func=_cache)


def _cache(args: argparse.Namespace) -> int:
    from cudrv._compile.cache import Cache

    cache = Cache(_config.cache_dir())
    files = cache.clear() if args.action == "clear" else cache.files()
    size = show_bytes(sum(file.size for file in files))
    if args.action == "clear":
        entries = "entry" if len(files) == 1 else "entries"
        print(f"Removed {len(files)} {entries} ({size}) from {cache.directory}")
    else:
        print(f"directory  {cache.directory}")
        print(f"entries    {len(files)}")
        print(f"size       {size} of at most {show_bytes(cache.limit)}")
    return 0
