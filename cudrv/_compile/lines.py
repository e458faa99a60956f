"""From an instruction back to the line of the user's that it comes from."""

import os
import re

from cudrv._compile import embedded, ptx, staging
from cudrv._compile.request import LINE_OPTIONS, Request


def with_lines(request: Request) -> Request:
    """Return the same request, with an option that records its lines in the PTX."""
    if any(re.fullmatch(LINE_OPTIONS, option) for option in request.options):
        return request
    return request._replace(options=(*request.options, "-lineinfo"))


class Lines:
    def __init__(self, request: Request) -> None:
        sources = () if embedded.holds_ptx(request) else request.sources
        files = [file for each in sources for file in (*each.headers, (each.label, each.source))]
        self._files = {staging.spelling(path): (path, text.split("\n")) for path, text in files}

    def _file_of(self, source: ptx.SourceLine) -> tuple[str, list[str]] | None:
        """Find the path and lines of a user's file. The compiler puts its working directory before a bare name."""
        return self._files.get(source.file) or self._files.get(os.path.basename(source.file))

    def is_users(self, source: ptx.SourceLine | None) -> bool:
        """Is this line the user's own? A library's line that was inlined into the user's is not."""
        return source is not None and self._file_of(source) is not None

    def find(self, source: ptx.SourceLine | None) -> tuple[str, str]:
        """Return the place of an instruction as file:line, and that line's text. Each is "" if it is not known.

        It is the innermost line that is the user's, since the instruction may have been inlined from CUDA's headers.
        """
        if source is None:
            return "", ""
        for each in source.chain():
            if found := self._file_of(each):
                return f"{found[0]}:{each.line}", "".join(found[1][each.line - 1 : each.line]).strip()
        return str(list(source.chain())[-1]), ""
