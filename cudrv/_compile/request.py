"""What goes into a build. It stands apart from `model`, since defining a kernel needs nothing else."""

from typing import NamedTuple

AUTOMATIC = "auto"  # the `compiler` of a request that names none: NVRTC, or else nvcc


class Request(NamedTuple):
    """One translation unit, as it stood when the user asked for it."""

    source: str
    path: str | None  # absolute; None for text
    names: tuple[str, ...]
    options: tuple[str, ...]
    include_dirs: tuple[str, ...]
    compiler: str
    headers: tuple[tuple[str, str], ...]  # every user header reached: absolute path and text
    certain: bool  # False where `headers` may be incomplete, which rules out the disk cache
    links: tuple[tuple[str, str, str], ...] = ()  # includer ("" is the source), operand as spelt, header
    preincludes: tuple[str, ...] = ()  # operands, from -include options
    nonce: str = ""  # keeps uncertain requests apart, since equal text does not make them equal
    home: str = ""  # where an uncertain request's files are, if `path` and the rest are relative for embedding

    @property
    def label(self) -> str:
        """What messages and `__FILE__` call the source."""
        return self.path or "<kernel>"

    def for_nvcc(self) -> "Request":
        """What an automatic request falls back on. Any other stays as it is."""
        return self._replace(compiler="nvcc") if self.compiler == AUTOMATIC else self
