"""The fields of the structs in kernels' parameters, from the debugging information of a second build.

The compiler describes a struct's members only if some code needs them, so a probe holds each struct by value. A struct
that is reached through a pointer inside another can be named only once that one is known, which takes another build.
"""

import io
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from elftools.elf.elffile import ELFFile

from cudrv._compile import dwarf, probe
from cudrv._compile.arch import Arch
from cudrv._compile.compilers import Compiler
from cudrv._compile.model import CType, Indexing
from cudrv._compile.request import LINE_OPTIONS, Request

_MOST_BUILDS = 3  # a struct, a span inside it, and the span's elements
_KERNEL = f"{probe.PREFIX}structs"

_TEMPLATES = """
template <class $T> struct $inner { typedef $T $type; };
template <class $T> struct $inner<const $T> : $inner<$T> {};
template <class $T> struct $inner<volatile $T> : $inner<$T> {};
template <class $T> struct $inner<const volatile $T> : $inner<$T> {};
template <class $T> struct $inner<$T*> : $inner<$T> {};
template <class $T> struct $inner<$T* __restrict__> : $inner<$T> {};
template <class $T, decltype(sizeof(0)) $N> struct $inner<$T[$N]> : $inner<$T> {};
template <class $T, decltype(sizeof(0)) $N> struct $inner<const $T[$N]> : $inner<$T> {};
template <class $T> struct $viewed : $inner<$T> {};
#ifdef CUDRV_H
template <class $T, int $N> struct $viewed<cudrv::view<$T, $N>> : $inner<$T> {};
#endif
template <int $I, class $A, class... $B> struct $nth : $nth<$I - 1, $B...> {};
template <class $A, class... $B> struct $nth<0, $A, $B...> : $viewed<$A> {};
template <int $I, class... $A> __device__ $nth<$I, $A...> $parameter(void (*)($A...));
// An order, an index's size and sign, and the extents, each as an array's length. dynamic_extent wraps round to 1.
template <unsigned long long... $W> struct $facts { char $end; };
template <unsigned long long $F, unsigned long long... $W> struct $facts<$F, $W...>
{ char (*$first)[$F + 2]; $facts<$W...> $rest; };
template <class $T> struct $indexing { typedef $facts<> $type; };
#ifdef _CUDA_STD_SPAN
template <class $T, decltype(sizeof(0)) $N> struct $indexing<::cuda::std::span<$T, $N>>
{ typedef $facts<0, 8, 0, $N> $type; };
#endif
#ifdef _CUDA_STD_MDSPAN
#define CUDRV_MDSPAN($order, $layout) \\
    template <class $T, class $I, decltype(sizeof(0))... $N> \\
    struct $indexing<::cuda::std::mdspan<$T, ::cuda::std::extents<$I, $N...>, ::cuda::std::$layout>> \\
    { typedef $facts<$order, sizeof($I), ($I(-1) < $I(1)), $N...> $type; };
CUDRV_MDSPAN(1, layout_right) CUDRV_MDSPAN(2, layout_left) CUDRV_MDSPAN(3, layout_stride)
#endif
template <class $T, class = void> struct $holder { char $value; $facts<> $indexed; };
template <class $T> struct $holder<$T, decltype(void(sizeof($T[1])))>
{ $T $value; typename $indexing<$T>::$type $indexed; };
"""
_ORDERS: tuple[Any, ...] = ("flat", "C", "F", "positive")
_DYNAMIC = -1  # cuda::std::dynamic_extent


def _probe(types: Sequence[str]) -> str:
    parameters = ", ".join(f"cudrv_holder<{each}>* cudrv_{index}" for index, each in enumerate(types))
    uses = "".join(f"*(volatile char*)&cudrv_{index}->cudrv_value = 0; " for index in range(len(types)))
    return f'{_TEMPLATES.replace("$", "cudrv_")}extern "C" __global__ void {_KERNEL}({parameters}) {{ {uses}}}\n'


def _indexing(facts: Any, size: int) -> Indexing | None:
    """Decode the probe's facts about a span or an mdspan. Return None for any other type, or an unexpected size."""
    numbers = []
    while len(members := [dwarf.unwrap(dwarf.type_of(each))[0] for each in facts.iter_children()]) == 2:
        first, facts = members
        numbers.append(dwarf.unwrap(dwarf.type_of(first))[1][0] - 2)
    if len(numbers) < 4:
        return None
    order, width, signed, *extents = numbers
    code = {1: "b", 2: "h", 4: "i", 8: "q"}[width]
    count = extents.count(_DYNAMIC) + len(extents) * (_ORDERS[order] == "positive")
    if struct.calcsize(f"P{count}{code}0P") != size:
        return None
    static = tuple(None if each == _DYNAMIC else each for each in extents)
    return Indexing(static, _ORDERS[order], code if signed else code.upper())


def _probed_types(cubin: bytes) -> Iterator[tuple[Any, Indexing | None]]:
    """Give the DWARF entry of each type that the probe holds, with its indexing if it is a span or an mdspan."""
    for unit in ELFFile(io.BytesIO(cubin)).get_dwarf_info(relocate_dwarf_sections=False).iter_CUs():
        for entry in unit.get_top_DIE().iter_children():
            if entry.tag == "DW_TAG_subprogram" and dwarf.name_of(entry) == _KERNEL:
                for parameter in entry.iter_children():
                    if parameter.tag == "DW_TAG_formal_parameter":
                        holder = dwarf.type_of(dwarf.type_of(parameter))
                        held, facts = (dwarf.unwrap(dwarf.type_of(each))[0] for each in holder.iter_children())
                        size = held.attributes.get("DW_AT_byte_size")
                        yield held, _indexing(facts, size and size.value)


def describe(
    compiler: Compiler, request: Request, arch: Arch, positions: Sequence[Mapping[int, bool]]
) -> list[dict[int, CType]]:
    """For each kernel, the innermost struct of each of its parameters at `positions`: see `probe.structs`."""
    places = [(kernel, position) for kernel, each in enumerate(positions) for position in each]
    types = [
        f"decltype(cudrv_parameter<{position}>({probe.address(request.names[kernel])}))::cudrv_type"
        for kernel, position in places
    ]
    options = tuple(option for option in request.options if not re.fullmatch(LINE_OPTIONS, option))
    debugged = request._replace(names=(), options=(*options, "-G"))
    found: list[dict[int, CType]] = [{} for _ in positions]
    for _ in range(_MOST_BUILDS):
        output = compiler.translate(debugged, _probe(types), arch._replace(virtual=False))
        if not output.image:  # a pointer is private, or the code needs optimising: what is not known keeps its size
            break
        held = list(_probed_types(output.image))
        reader = dwarf.Reader({spelling: indexing for spelling, (_, indexing) in zip(types, held, strict=True)})
        for (kernel, position), spelling, (entry, _) in zip(places, types, held, strict=False):
            ctype = reader.read(entry, spelling, level=0 if positions[kernel][position] else 1)
            if ctype.kind == "struct":  # an abstract class cannot be held, and a name may only look like one of CUDA's
                found[kernel][position] = ctype
        if not (more := [spelling for spelling in reader.undescribed if spelling not in types]):
            break
        types += more
    return found
