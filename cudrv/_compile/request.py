"""What goes into a build. It stands apart from `model`, since defining a kernel needs nothing else."""

import re
from typing import NamedTuple

AUTOMATIC = "auto"  # the `compiler` of a request that names none: NVRTC, or else nvcc
LINE_OPTIONS = r"--?(G|lineinfo|device-debug|generate-line-info)"  # each makes the compiler record source lines
_RELOCATABLE = r"^(?:-rdc|--relocatable-device-code)[=\s]+true$|^(?:-dc|--device-c)$"


class CodeFile(NamedTuple):
    """Compiled code, as it stood when the user asked for it."""

    label: str  # its path, if it has one
    encoded: str  # in base 64, since requests are written as JSON

    @property
    def data(self) -> bytes:
        import binascii

        return binascii.a2b_base64(self.encoded)


class Request(NamedTuple):
    """One translation unit and what it is linked with, as it stood when the user asked for it."""

    source: str
    path: str | None  # absolute; None for text
    names: tuple[str, ...]
    options: tuple[str, ...]
    include_dirs: tuple[str, ...]
    compiler: str
    headers: tuple[tuple[str, str], ...]  # every user header reached: absolute path and text
    certain: bool  # False if the compiler may read more than `headers`, as by #include MACRO; that rules out the cache
    links: tuple[tuple[str, str, str], ...] = ()  # includer ("" is the source), operand as spelt, header
    preincludes: tuple[str, ...] = ()  # operands, from -include options
    nonce: str = ""  # keeps uncertain requests apart, since equal text does not make them equal
    home: str = ""  # where an uncertain request's files are, if `path` and the rest are relative for embedding
    linked: tuple["Request | CodeFile", ...] = ()  # a source among these takes this request's options
    prebuilt: CodeFile | None = None  # the code of which `source` is only the declaration

    @property
    def label(self) -> str:
        """What messages and `__FILE__` call the source."""
        return self.path or "<kernel>"

    @property
    def sources(self) -> list["Request"]:
        """This one, and those that it is linked with."""
        return [self, *(each for each in self.linked if isinstance(each, Request))]

    @property
    def relocatable(self) -> bool:
        """Whether the options ask for code that must be linked."""
        return bool(re.search(_RELOCATABLE, "\n".join(self.options), re.MULTILINE))

    @property
    def needs_linker(self) -> bool:
        return bool(self.linked) or self.relocatable

    def for_nvcc(self) -> "Request":
        """Return the request that an automatic one falls back on. One that names its compiler stays as it is."""
        return self._replace(compiler="nvcc") if self.compiler == AUTOMATIC else self
