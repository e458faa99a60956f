"""A kernel's parameter in one state, with the rules that every kind of array shares.

Errors are phrases, to which `Arguments` adds the parameter's name. Their advice must be safe to follow. Where the
kernel writes, it must say that the results go to the new array.
"""

import functools
from collections import defaultdict
from typing import Any

import numpy as np

from cudrv._compile.model import FLOAT8, CType, Parameter, PointerUse, Usage
from cudrv._marshal import records
from cudrv._residency.buffer import BLOCK_ALIGNMENT
from cudrv._residency.span import READ, WRITE
from cudrv._runtime import Runtime


def _lane_dtypes(dtype: np.dtype[Any]) -> set[np.dtype[Any]]:
    if dtype.fields is None:
        return {dtype.base}
    return {lane for field in dtype.fields.values() for lane in _lane_dtypes(field[0])}


def suits(element: CType, dtype: np.dtype[Any]) -> bool:
    """Can an array of this native dtype be passed for a pointer to `element`?"""
    if element.kind == "void":
        return True
    if element.kind == "struct":
        whole = element.lanes > 1 and dtype.itemsize == element.size  # a row of structs, as one element
        return whole or records.difference(element, dtype) is None
    if element.kind in FLOAT8 and dtype in (np.uint8, f"u{element.size}", f"V{element.size}"):  # the raw bits
        return True
    if element.kind == "char":
        return dtype.kind == "S" or dtype in (np.int8, np.uint8)
    if element.kind == "pointer":
        return dtype in (np.uint64, np.int64)
    if dtype == element.dtype:
        return True
    if element.lanes > 1 and dtype.itemsize == element.size:
        if dtype.kind == "c":
            return element.kind == "float" and element.lanes == 2
        return _lane_dtypes(dtype) == {element.dtype}
    return False


def _access(promise: int, use: PointerUse) -> int:
    """Decide whether an argument is read or written: by the code if that is known, and otherwise by the promise."""
    if not (use.writes or (use.escapes and promise != READ)):
        return READ
    return WRITE if promise == WRITE and not use.reads else READ | WRITE


class KernelParameter:
    """A parameter, with how this kernel accesses it and what its launcher has learnt about its arguments.

    `use` is what the code does through it, if that is known, and `usage` the same for the fields of a struct. A view or
    a span counts as a pointer to its elements, with an `indexing`.
    """

    def __init__(
        self,
        declared: Parameter,
        kernel: str,
        runtime: Runtime,
        promise: int = 0,
        packed: bool = False,
        use: PointerUse | None = None,
        usage: Usage | None = None,
    ) -> None:
        self.declared, self.kernel, self.runtime = declared, kernel, runtime
        self.position, self.element, self.pointer = declared.position, declared.element, declared.pointer
        self.size, self.alignment = (8, 8) if self.pointer else (self.element.size, self.element.alignment)
        self.const, self.indexing, self.usage = declared.const, None, usage or Usage()
        if not self.pointer and self.element.indexing and self.element.target:
            self.pointer, self.const, self.indexing = True, self.element.const, self.element.indexing
            self.element, packed = self.element.target, packed or self.indexing.order != "flat"
        self.use = use = use or PointerUse(declared.position, 0, escapes=True)
        self.promise = promise or READ * self.const
        self.access = _access(self.promise, use)
        # A store in the code may be on a path that this call does not take, so the promise may yet be true.
        self.const_but_stored = self.promise == READ and use.writes
        self.must_stay_unchanged = False  # see `as_unwritten`
        self.packed = packed
        self.writes = self.access >= WRITE
        self.overaligned = self.pointer and self.element.alignment > BLOCK_ALIGNMENT  # then no offset is sure to suit
        # By the type of argument: the dtypes or signatures that have passed, in which a launcher's guards look.
        self.accepted: defaultdict[type, set[object]] = defaultdict(set)
        self.launcher_cache: dict[str, Any] = {}  # anything else that its cases share
        self._parts: dict[str, KernelParameter] = {}
        self._alignments: dict[np.dtype[Any], int] = {}
        self._variants: dict[tuple[int, bool], KernelParameter] = {}

    def __str__(self) -> str:
        return f"Parameter {self.position} ({self.declared}) of {self.kernel}"

    def promised(self, access: int | None, packed: bool) -> "KernelParameter":
        """Return the variant of this parameter for an argument inside `readonly`, `writeonly` or `packed`."""
        if access == WRITE and self.const:
            raise TypeError("it is const, so it cannot be writeonly")
        if (key := (access or self.promise, packed)) not in self._variants:
            self._variants[key] = KernelParameter(self.declared, self.kernel, self.runtime, *key, self.use)
        return self._variants[key]

    def part(self, suffix: str, ctype: CType, offset: int | None = None) -> "KernelParameter":
        """Return a parameter for the field of a struct at `offset` or, with no offset, for what a pointer points to."""
        if suffix not in self._parts:
            name = f"{self.declared.name or ''}{suffix}"
            declared = Parameter(self.position, name, ctype, False, False)
            if ctype.kind == "pointer" and ctype.target:
                declared = Parameter(self.position, name, ctype.target, True, ctype.const)
            use = None if offset is None else self.usage.of(self.position, self.use.offset + offset)
            if self.use.unseen:
                use = self.use
            self._parts[suffix] = KernelParameter(declared, self.kernel, self.runtime, use=use, usage=self.usage)
        return self._parts[suffix]

    @property
    def dtype_text(self) -> str:
        """Python for the dtype of its elements."""
        whole = self.declared.name is None or self.declared.name.isidentifier()
        return f"k.signature[{self.position}].dtype" if whole else f"np.{self.element.dtype!r}"

    @functools.cached_property
    def as_unwritten(self) -> "KernelParameter":
        """The variant for an array that cannot take results. The call then verifies that the code stored none."""
        use = self.use._replace(writes=False)
        variant = KernelParameter(self.declared, self.kernel, self.runtime, READ, self.packed, use)
        variant.must_stay_unchanged = True
        return variant

    def advise(self, copy: str) -> str:
        """Write the advice to pass the expression `copy` instead, saying where the results then go."""
        return f"Make b = {copy}, pass b, and read the results from b" if self.writes else f"Pass {copy}"

    def alignment_for(self, dtype: np.dtype[Any]) -> int:
        """What the device address of an array must be a multiple of. Raises if the dtype does not suit."""
        if dtype not in self._alignments:
            if not suits(self.element, dtype.newbyteorder("=")):
                raise TypeError(self._why_not(dtype))
            declared = dtype.alignment if self.element.kind == "void" else self.element.alignment
            self._alignments[dtype] = max(declared, self.use.widest)
        return self._alignments[dtype]

    def _why_not(self, dtype: np.dtype[Any]) -> str:
        element, wanted = self.element, self.element.dtype
        if element.kind == "struct":
            return (
                f"{records.difference(element, dtype.newbyteorder('='))}, in the dtype {dtype}. Allocate the array as "
                f"np.zeros(shape, {self.dtype_text}), and set its fields by name"
            )
        if element.kind == "pointer":
            advice = "Its elements are device addresses, so pass a list of arrays"
        elif dtype.kind in "mM":
            advice = "Dates are 64-bit integers, so declare it long long and pass a.view('int64')"
        elif self.writes:
            advice = f"The kernel writes it, so allocate it as {wanted} from the start, or change the parameter's type"
        else:
            advice = f"Convert it (a.astype('{wanted}')), or change the parameter's type"
        return f"it takes {wanted}, but the array is {dtype}. {advice}"

    def check_writeable(self, writeable: bool) -> None:
        if self.writes and not writeable:
            raise ValueError(
                "it is written, but the array is read-only. If the kernel only reads it, declare it const or pass "
                f"cudrv.readonly(a). Otherwise: {self.advise('a.copy()').lower()}"
            )

    def check_aligned(self, address: int, dtype: np.dtype[Any]) -> None:
        if address % (alignment := self.alignment_for(dtype)):
            problem = f"it needs an address that is a multiple of {alignment}, and this view's is not"
            if alignment == self.use.widest > dtype.itemsize:
                problem = f"the kernel reaches through it {alignment} bytes at a time, so {problem}"
            raise ValueError(f"{problem}. {self.advise('a.copy()')}")

    def check_overaligned(self, ptr: int) -> None:
        if ptr % (alignment := self.element.alignment):
            raise ValueError(
                f"{self}: its type needs an address that is a multiple of {alignment}, but device memory is only "
                f"sure to be aligned to {BLOCK_ALIGNMENT}. Lower the type's alignas, and pad it instead."
            )
