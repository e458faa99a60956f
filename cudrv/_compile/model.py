"""What comes out of a build, and the protocols of what does the building. All of it is immutable and pickles."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from cudrv._compile.request import Request
from cudrv._signals import tolerating

Kind = Literal[
    "void", "bool", "char", "int", "uint", "float", "bfloat", "e4m3", "e5m2", "e8m0", "complex", "pointer", "struct"
]
FLOAT8 = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e8m0": "float8_e8m0fnu"}  # in ml_dtypes and PyTorch


class Field(NamedTuple):
    """A member of a struct. A union, or a run of bit-fields, is one field whose type has no fields."""

    name: str
    offset: int
    type: "CType"
    shape: tuple[int, ...] = ()  # if it is an array


class Indexing(NamedTuple):
    """How a view, a span or an mdspan finds its elements.

    In memory it is a pointer, then the extents that are not static, and then the strides if its order has any.
    """

    extents: tuple[int | None, ...]  # None where the argument decides
    order: Literal["any", "positive", "C", "F", "flat"]  # the first two have strides; "flat" is a span's
    code: str  # the `struct` code of an extent or a stride


class CType(NamedTuple):
    """A C++ type as the compiler described it.

    `kind` is that of one lane: `float4` is "float" with 4 lanes, `__half2` "float" with 2, `float[3]`
    "float" with 3. An enum has its underlying type's kind. "char" is plain `char`, whose sign is nobody's
    intent. "void" also stands for incomplete types.
    """

    name: str  # "float", "float4", "Particle"
    kind: Kind
    size: int
    alignment: int
    lanes: int = 1
    fields: tuple[Field, ...] = ()  # of one lane; none where only the struct's size is known
    target: "CType | None" = None  # the elements of a pointer, or of a struct that has `indexing`
    const: bool = False  # whether those are
    indexing: Indexing | None = None
    row: int = 0  # for an array type, the length of its last dimension, or else the lanes of the vectors in it

    def __repr__(self) -> str:
        return f"<CType {self.name}>"

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of one lane."""
        width = self.size // self.lanes
        if self.kind == "struct":
            return _record(self.fields, width) if self.fields else np.dtype(f"V{width}")
        if self.kind == "bfloat":
            return bfloat16()
        if self.kind in FLOAT8:
            return float8(FLOAT8[self.kind])
        if self.kind == "void":
            return np.dtype(np.uint8)
        return np.dtype(f"{_DTYPE_CODES[self.kind]}{width}")


def _format(field: Field) -> np.dtype[Any]:
    dtype, shape = field.type.dtype, field.shape + (field.type.lanes,) * (field.type.lanes > 1)
    if field.type.kind == "char" and shape:
        dtype, shape = np.dtype(f"S{shape[-1]}"), shape[:-1]
    return np.dtype((dtype, shape))


def _record(fields: tuple[Field, ...], size: int) -> np.dtype[Any]:
    formats, offsets = list(map(_format, fields)), [field.offset for field in fields]
    aligned = all(at % each.alignment == size % each.alignment == 0 for at, each in zip(offsets, formats, strict=True))
    names = [field.name for field in fields]
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size, "aligned": aligned})


def qualified(ctype: CType, const: bool) -> str:
    return f"{ctype.name}{' const' * const}" if ctype.kind == "pointer" else f"{'const ' * const}{ctype.name}"


def opaque_type(size: int, alignment: int) -> CType:
    """Make a type of which only the size is known."""
    return CType(f"struct of {size} bytes", "struct", size, alignment)


def pointer_type(target: CType, const: bool) -> CType:
    return CType(f"{qualified(target, const)}*", "pointer", 8, 8, target=target, const=const)


def view_type(target: CType, const: bool, rank: int) -> CType:
    """`cudrv::view`, as include/cudrv.h lays it out."""
    index = CType("long long", "int", 8, 8)
    fields = (
        Field("data", 0, pointer_type(target, const)),
        Field("shape", 8, index, (rank,)),
        Field("strides", 8 + 8 * rank, index, (rank,)),
    )
    name = f"cudrv::view<{qualified(target, const)}, {rank}>"
    return CType(name, "struct", 8 + 16 * rank, 8, 1, fields, target, const, Indexing((None,) * rank, "any", "q"))


_DTYPE_CODES = {
    "bool": "b",
    "char": "i",
    "int": "i",
    "uint": "u",
    "float": "f",
    "complex": "c",
    "pointer": "u",
}


def _from_ml_dtypes(name: str, bits: Any) -> np.dtype[Any]:
    with tolerating(ImportError):
        import ml_dtypes

        bits = getattr(ml_dtypes, name, bits)
    dtype: np.dtype[Any] = np.dtype(bits)
    return dtype


def bfloat16() -> np.dtype[Any]:
    """Return ml_dtypes' bfloat16 where it is installed, and otherwise a dtype for the raw bits."""
    return _from_ml_dtypes("bfloat16", np.uint16)


def float8(name: str) -> np.dtype[Any]:
    """Return ml_dtypes' type where it is installed, and otherwise the raw bits in a field that names the format."""
    return _from_ml_dtypes(name, [(name, np.uint8)])


class Parameter(NamedTuple):
    """One parameter in a `Kernel.signature`.

    Attributes:
        position: Its index, from 0.
        name: Its name in the source, which works as a keyword, or None if that is not known.
        pointer: Whether it is a pointer. If so, `element` describes what it points to.
        element: Its type, in cudrv's own form. `ctype` and `dtype` are the useful forms.
        const: Whether it points to const.
    """

    position: int
    name: str | None  # from the source text, for messages and keywords
    element: CType
    pointer: bool
    const: bool

    @property
    def ctype(self) -> str:
        """Its type as C++ writes it, such as "const float*"."""
        return pointer_type(self.element, self.const).name if self.pointer else self.element.name

    @property
    def dtype(self) -> np.dtype[Any]:
        """A dtype to allocate the argument with. A struct's has its fields, and a view's is that of its elements."""
        target = self.element.target if self.element.indexing and not self.pointer else None
        return (target or self.element).dtype

    def __str__(self) -> str:
        return f"{self.ctype} {self.name}" if self.name else self.ctype


class PointerUse(NamedTuple):
    """What a kernel's code does through one pointer: a parameter, or the field at `offset` in one."""

    position: int
    offset: int
    reads: bool = False
    writes: bool = False
    escapes: bool = False  # it goes where it was not followed, so more may happen through it
    widest: int = 1  # the bytes of its widest access, which faults unless its address is a multiple of them
    unseen: bool = False  # the code is not known, so it may also write through the pointers that this leads to


class Usage(NamedTuple):
    """What a kernel's code was seen to do. The defaults claim nothing, as for code that was embedded without this."""

    pointers: tuple[PointerUse, ...] = ()
    dynamic_shared: bool = False  # it uses an `extern __shared__` array
    confined: bool = False  # it follows no address that it finds in memory or is given as a number
    samplers: tuple[str, ...] = ()  # the functions with which it reads textures, such as "tex2D"
    allocates: bool = False  # it calls `malloc` or `new`

    def of(self, position: int, offset: int = 0) -> PointerUse:
        """Return the use of the pointer at `offset` in a parameter. One of which nothing is known has escaped."""
        found = (use for use in self.pointers if (use.position, use.offset) == (position, offset))
        return next(found, PointerUse(position, offset, escapes=True))


class Entry(NamedTuple):
    """A kernel in an image."""

    symbol: str  # for cuModuleGetFunction
    signature: tuple[Parameter, ...]
    grid_of_clusters: bool = False  # `__block_size__` makes its grid count clusters, not blocks
    usage: Usage = Usage()


class Variable(NamedTuple):
    """A `__device__` or `__constant__` variable in an image."""

    symbol: str  # for cuModuleGetGlobal
    element: CType
    shape: tuple[int, ...]
    constant: bool  # in `__constant__` memory
    fixed: bool = False  # const and not volatile, so the compiler may have put its value in the code

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element.size


class Site(NamedTuple):
    """An instruction's access to memory, in a checked module. A report of a bad access is made from it."""

    line: str  # as file:line
    text: str  # of that line
    verb: str  # "read", "wrote" or "updated"
    space: str
    size: int
    words: tuple[int, ...]  # indexes in `Checks.words` of the pointers that its address may come from
    variable: str  # what to call the variable that it may come from


class Checks(NamedTuple):
    """What the host must know of a checked module. See `checks`."""

    sites: tuple[Site, ...]
    words: tuple[tuple[int, int], ...]  # each a parameter's position, and an offset in it
    follows_unknown_pointers: bool  # some address comes from neither a parameter nor a variable
    holds_addresses: tuple[str, ...]  # the variables whose first values point into the module itself
    reading_y: tuple[str, ...]  # the kernels in which the user's own code reads threadIdx.y or blockIdx.y


class Binary(NamedTuple):
    """The result of a build: the code for the driver, and all that the host must know about it."""

    image: bytes  # for cuModuleLoadData; PTX includes its NUL
    kernels: Mapping[str, Entry]  # by the name that the user gave
    variables: Mapping[str, Variable]  # by qualified C++ name
    stateful: bool  # kernels can write memory of the module's own, so their order matters
    prints: bool  # a kernel calls printf or assert
    has_statics: bool = True  # some function has a static variable, or that is not known
    checks: Checks | None = None
    compiler: str = ""  # "nvrtc" or "nvcc", whichever built it, if that is known
    log: str = ""  # this and the next are left out of embedded modules
    ptx: str = ""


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


class PtxTarget(Target, Protocol):
    """A device's own target, whose build can be stopped half way."""

    def to_ptx(self, request: Request) -> Binary:
        """The first half of `build`, with source lines. Its image is PTX."""

    def from_ptx(self, binary: Binary) -> Binary:
        """The second half."""


class Output(NamedTuple):
    """One run of a CUDA compiler."""

    log: str
    image: bytes = b""  # empty after a failure
    ptx: str = ""
    symbols: tuple[str, ...] = ()  # the lowered form of each of the request's names
