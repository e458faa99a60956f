"""`cudrv embed`: builds kernels ahead of time into a Python module."""

import argparse
import sys


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "embed",
        help="build kernels ahead of time into a Python module",
        description="Build kernels into a Python module that needs no compiler. No GPU is needed.",
        epilog="example: cudrv embed kernels.cu -k axpy -k 'hist_i32=hist<int>' --arch sm_90 -o kernels.py",
    )
    add = parser.add_argument
    add("source", help="the .cu file")
    add(
        "-k",
        "--kernel",
        action="append",
        required=True,
        metavar="[NAME=]KERNEL",
        help="a kernel's C++ name, after its Python name if that differs; repeatable",
    )
    add("--arch", action="append", required=True, help="such as sm_90; repeatable, or separated by commas")
    add("-o", "--output", required=True, metavar="FILE", help="the Python file to write")
    add("-I", "--include-dir", action="append", default=[], metavar="DIR", help="where your headers are")
    add("-D", "--define", action="append", default=[], metavar="NAME[=VALUE]", help="define a macro")
    add("--option", action="append", default=[], help="a compiler option, as in --option=--use_fast_math")
    add("--compiler", choices=("nvrtc", "nvcc"), help="default: nvrtc, or nvcc for a source that needs it")
    add("--link", action="append", default=[], metavar="FILE", help="a source, PTX, object or library; repeatable")
    add("--no-source", action="store_true", help="leave out the source, which the simulator needs if there is no PTX")
    add("--check", action="store_true", help="write nothing, and exit with 1 if the output is out of date")
    parser.set_defaults(func=_embed)


def _embed(args: argparse.Namespace) -> int:
    from pathlib import Path

    from cudrv import embed

    current = embed.write(
        Path(args.source),
        args.kernel,
        args.output,
        arch=[arch.strip() for given in args.arch for arch in given.split(",")],
        options=[*(f"-D{macro}" for macro in args.define), *args.option],
        include_dirs=args.include_dir,
        compiler=args.compiler,
        link=[Path(file) for file in args.link],
        include_source=not args.no_source,
        check=args.check,
    )
    if args.check and not current:
        state = "out of date" if Path(args.output).exists() else "missing"
        print(f"{args.output} is {state}. Run the same command without --check.", file=sys.stderr)
        return 1
    print(f"{args.output} is up to date" if current else f"Wrote {args.output}")
    return 0
