"""What goes into a build and what comes out. All of it is immutable and pickles."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from cudrv._compile.request import Request as Request

Kind = Literal["void", "bool", "char", "int", "uint", "float", "bfloat", "complex", "pointer", "struct"]


class CType(NamedTuple):
    """A C++ type as the compiler described it.

    `kind` is that of one lane: `float4` is "float" with 4 lanes, `__half2` "float" with 2, `float[3]`
    "float" with 3. An enum has its underlying type's kind. "char" is plain `char`, whose sign is nobody's
    intent. "void" also stands for incomplete types.
    """

    name: str  # "float", "float4", "struct of 24 bytes"
    kind: Kind
    size: int
    alignment: int
    lanes: int = 1

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of one lane; opaque bytes for a struct."""
        width = self.size // self.lanes
        if self.kind == "struct":
            return np.dtype(f"V{width}")
        if self.kind == "bfloat":
            return bfloat16()
        if self.kind == "void":
            return np.dtype(np.uint8)
        return np.dtype(f"{_DTYPE_CODES[self.kind]}{width}")


_DTYPE_CODES = {
    "bool": "b",
    "char": "i",
    "int": "i",
    "uint": "u",
    "float": "f",
    "complex": "c",
    "pointer": "u",
}


def bfloat16() -> np.dtype[Any]:
    """ml_dtypes' bfloat16 where it is installed, else the raw bits."""
    try:
        import ml_dtypes
    except ImportError:
        return np.dtype(np.uint16)
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


class Parameter(NamedTuple):
    """One kernel parameter. For a pointer, `element` and `const` describe what it points to."""

    position: int
    name: str | None  # for messages only
    element: CType
    pointer: bool
    const: bool

    @property
    def ctype(self) -> str:
        return f"{'const ' * self.const}{self.element.name}*" if self.pointer else self.element.name

    @property
    def dtype(self) -> np.dtype[Any]:
        """A dtype to allocate the argument with."""
        return self.element.dtype

    def __str__(self) -> str:
        return f"{self.ctype} {self.name}" if self.name else self.ctype


class Entry(NamedTuple):
    """A kernel in an image."""

    symbol: str  # for cuModuleGetFunction
    signature: tuple[Parameter, ...]
    grid_of_clusters: bool = False  # `__block_size__` makes its grid count clusters, not blocks


class Variable(NamedTuple):
    """A `__device__` or `__constant__` variable in an image."""

    symbol: str  # for cuModuleGetGlobal
    element: CType
    shape: tuple[int, ...]
    constant: bool  # in `__constant__` memory
    fixed: bool = False  # const and not volatile, so the compiler may have put its value in the code


class Binary(NamedTuple):
    image: bytes  # for cuModuleLoadData; PTX includes its NUL
    kernels: Mapping[str, Entry]  # by the name that the user gave
    variables: Mapping[str, Variable]  # by qualified C++ name
    stateful: bool  # kernels can write memory of the module's own, so their order matters
    prints: bool  # a kernel calls printf or assert
    has_statics: bool = True  # some function has a static variable, or that is not known


class Target(Protocol):
    """Something to build for: a GPU architecture, or the simulator.

    Targets are hashable, and equal ones share their builds. One whose tools take options from environment
    variables names them in an attribute, `environment`.
    """

    @property
    def arch(self) -> str:
        """Such as "sm_90". An embedded module looks its code up by this."""

    def identity(self, request: Request) -> str:
        """All that decides the output apart from the request, found without loading a compiler."""

    def build(self, request: Request) -> Binary:
        """Compile now, in this thread. Raises CompileError."""


class Output(NamedTuple):
    """One run of a CUDA compiler."""

    log: str
    image: bytes = b""  # empty after a failure
    ptx: str = ""
    symbols: tuple[str, ...] = ()  # the lowered form of each of the request's names
