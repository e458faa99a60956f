"""`cudrv trace`: reads a trace file. It needs no GPU."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TextIO

from cudrv import _config
from cudrv._errors import Error

if TYPE_CHECKING:
    from cudrv._report.reader import Trace


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "trace",
        help="see where the time and the memory went, from a trace file",
        description="Read a trace that CUDRV_TRACE=FILE or cudrv.tracing(FILE) wrote. No GPU is needed.",
    )
    actions = parser.add_subparsers(title="actions", required=True, metavar="ACTION")

    def action(name: str, run: Callable[[argparse.Namespace], int], purpose: str) -> argparse.ArgumentParser:
        command = actions.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        command.add_argument("--state", type=int, metavar="KEY", help="read one State alone, if there are several")
        command.set_defaults(func=run)
        return command

    summary = action("summary", _summary, "show where the time and the memory went, and advice")
    page = action("html", _html, "draw a timeline, as one page that works offline")
    perfetto = action("perfetto", _perfetto, "convert the trace for Perfetto")
    replay = action("replay", _replay, "predict the counters under another memory limit")
    summary.add_argument("files", nargs="+", metavar="FILE", help="a trace, or several to add up; each may be gzipped")
    for command in (page, perfetto, replay):
        command.add_argument("file", metavar="FILE", help="the trace; it may be gzipped")
    replay.add_argument("--limit", metavar="SIZE", help="such as 2GiB or 50%%; without it, show traffic against limit")
    for command in (summary, replay):
        command.add_argument("--json", action="store_true", help="print JSON")
    for command, suffix in ((page, ".html"), (perfetto, ".perfetto.json")):
        command.add_argument("-o", "--output", metavar="OUT", help=f"the file to write (default: FILE with {suffix})")
        command.set_defaults(suffix=suffix)


def _open(args: argparse.Namespace) -> "Trace":
    from cudrv._report.reader import Trace

    return Trace(args.file, args.state)


def _print_notes(notes: list[str]) -> None:
    for note in notes:
        print(f"cudrv: note: {note}", file=sys.stderr)


def _print(args: argparse.Namespace, result: dict[str, Any], as_text: Callable[[dict[str, Any]], str]) -> int:
    import json

    print(json.dumps(result, indent=2) if args.json else as_text(result), flush=True)
    _print_notes(result["notes"])
    return 0


def _write(args: argparse.Namespace, write: "Callable[[Trace, TextIO], list[str]]") -> int:
    """The output is not touched until the whole trace has been read."""
    import shutil
    import tempfile

    output = args.output or os.path.splitext(args.file.removesuffix(".gz"))[0] + args.suffix
    if os.path.exists(output) and os.path.exists(args.file) and os.path.samefile(output, args.file):
        raise Error(f"{output} is the trace itself. Name another file with -o.")
    with tempfile.TemporaryFile("w+", encoding="utf-8") as draft:
        notes = write(_open(args), draft)
        draft.seek(0)
        try:
            with open(output, "w", encoding="utf-8") as out:
                shutil.copyfileobj(draft, out)
        except OSError as error:
            raise Error(f"{output} cannot be written: {error.strerror}. Name another file with -o.") from None
    _print_notes(notes)
    print(f"Wrote {output}", file=sys.stderr)
    return 0


def _summary(args: argparse.Namespace) -> int:
    from cudrv._report.reader import Trace
    from cudrv._report.summary import summarise
    from cudrv._report.summary_text import as_text

    files = {os.path.realpath(file): file for file in args.files}  # as in `job.jsonl job*.jsonl`, each counts once
    return _print(args, summarise(*(Trace(file, args.state) for file in files.values())), as_text)


def _html(args: argparse.Namespace) -> int:
    from cudrv._report.page import write_page

    return _write(args, write_page)


def _perfetto(args: argparse.Namespace) -> int:
    from cudrv._report.perfetto import write_perfetto

    return _write(args, write_perfetto)


def _replay(args: argparse.Namespace) -> int:
    from cudrv._report import replay, replay_text

    if (limit := _config.parse_limit(args.limit)) is None:
        return _print(args, replay.sweep(_open(args)), replay_text.sweep_as_text)
    return _print(args, replay.predict(_open(args), limit), replay_text.prediction_as_text)
