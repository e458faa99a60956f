"""Asks the compiler for the types of kernel parameters and of variables.

`table` gives C++14 to put after the user's source. It defines one
`extern "C"` row of 64-bit words for each kernel and variable: a count, then that many words. Read a row from
the PTX, and decode it with `signature` or `variable`.

The probe includes no header. It knows CUDA's half types and their like by declaring `struct __half;` and so on.
Every identifier starts with `cudrv_`, out of the way of the user's macros.
"""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from cudrv._compile import declarations
from cudrv._compile.model import CType, Kind, Parameter, Variable, pointer_type, view_type
from cudrv._compile.request import Request
from cudrv._errors import CompileError

if TYPE_CHECKING:
    from cudrv._compile import ptx

PREFIX = "cudrv_probe_"

_LANES: dict[str, Kind] = {
    **dict.fromkeys(("char", "short", "int", "long", "longlong"), "int"),
    **dict.fromkeys(("uchar", "ushort", "uint", "ulong", "ulonglong"), "uint"),
    **dict.fromkeys(("float", "double"), "float"),
}
_FLOAT8: tuple[Kind, ...] = ("e4m3", "e5m2", "e8m0")
_WIDE = ("long", "ulong", "longlong", "ulonglong", "double")
# Name, kind and lanes. A word refers to a type by its place in this list.
_SCALARS: list[tuple[str, Kind, int]] = [
    ("bool", "bool", 1),
    ("char", "char", 1),
    *((name, "int", 1) for name in ("signed char", "short", "int", "long", "long long", "wchar_t")),
    *((f"unsigned {name}", "uint", 1) for name in ("char", "short", "int", "long", "long long")),
    *((name, "uint", 1) for name in ("char16_t", "char32_t")),
    *((name, "float", 1) for name in ("float", "double")),
]
_VECTORS = [(f"{stem}{lanes}", kind, lanes) for stem, kind in _LANES.items() for lanes in (1, 2, 3, 4)]
_STRUCTS: list[tuple[str, Kind, int]] = [
    *((f"{stem}4_{alignment}a", _LANES[stem], 4) for stem in _WIDE for alignment in (16, 32)),
    ("__half", "float", 1),
    ("__half2", "float", 2),
    ("__nv_bfloat16", "bfloat", 1),
    ("__nv_bfloat162", "bfloat", 2),
    *((f"__nv_fp8{x}_{kind}", kind, lanes) for kind in _FLOAT8 for x, lanes in (("", 1), ("x2", 2), ("x4", 4))),
]
_UNNAMED: list[tuple[str, Kind, int]] = [
    ("void", "void", 1),
    ("incomplete type", "void", 1),
    ("struct", "struct", 1),
    ("complex<float>", "complex", 1),
    ("complex<double>", "complex", 1),
]
_TYPES = _UNNAMED + _SCALARS + _VECTORS + _STRUCTS
KNOWN = {name: (kind, lanes) for name, kind, lanes in _TYPES}

# A type takes three words. The first holds its place in _TYPES, these flags, its pointer depth and its
# alignment; the second is its size; the third is the number of elements, where it is an array, and above that the
# length of its last dimension. A view has the words of its elements, with its rank in the first.
_CONST, _REFERENCE, _ENUM, _VOLATILE, _DEPTH, _ALIGNMENT = 1 << 8, 1 << 9, 1 << 10, 1 << 11, 1 << 16, 1 << 32
_INNERMOST_CONST, _RANK, _ROW = 1 << 12, 1 << 24, 1 << 40

# The table begins with these. NVRTC and nvcc need them before the source instead: a later redeclaration hides
# a type from the templates above it. The vector types are built in, and NVRTC's own templates use them.
DECLARATIONS = "#ifndef CUDRV_DECLARED\n#define CUDRV_DECLARED\n{}\n#endif\n".format(
    " ".join(f"struct {name};" for name, _, _ in _STRUCTS)
)

# The constants are enumerators, since static members would each become a variable of the module.
_TEMPLATES = f"""
{DECLARATIONS}
#ifdef __NVCC_DIAG_PRAGMA_SUPPORT__
#pragma nv_diag_suppress 1215, 1444
#endif
typedef decltype(0ull) $word;
template <class $T, class = void> struct $imaginary {{ enum : $word {{ $id = 2 }}; }};
#ifndef imag
template <template <class> class $C>
struct $imaginary<$C<float>, decltype(void(sizeof((($C<float>*)0)->imag())))>
{{ enum : $word {{ $id = sizeof($C<float>) == 8 ? 3 : 2 }}; }};
template <template <class> class $C>
struct $imaginary<$C<double>, decltype(void(sizeof((($C<double>*)0)->imag())))>
{{ enum : $word {{ $id = sizeof($C<double>) == 16 ? 4 : 2 }}; }};
#endif
template <class $T, bool = __is_enum($T)> struct $named : $imaginary<$T> {{}};
@NAMED@
template <class $T> struct $named<$T, true>
{{ enum : $word {{ $id = $named<__underlying_type($T)>::$id | {_ENUM} }}; }};
template <$word $F, $word $S, $word $N> struct $words
{{ enum : $word {{ $flags = $F, $size = $S, $count = $N }}; }};
template <class $T, class = void> struct $leaf : $words<1 + {_ALIGNMENT}ull, 1, 0> {{}};
template <class $T> struct $leaf<$T, decltype(void(sizeof($T)))>
: $words<$named<$T>::$id + alignof($T) * {_ALIGNMENT}ull, sizeof($T), 0> {{}};
template <class $T> struct $strip {{ typedef $T $plain; enum : $word {{ $const = 0 }}; }};
template <class $T> struct $strip<volatile $T> {{ typedef $T $plain; enum : $word {{ $const = 0 }}; }};
template <class $T> struct $strip<const $T> {{ typedef $T $plain; enum : $word {{ $const = {_CONST} }}; }};
template <class $T> struct $strip<const volatile $T>
{{ typedef $T $plain; enum : $word {{ $const = {_CONST | _VOLATILE} }}; }};
template <class $T> struct $type;
template <class $T> struct $bare : $leaf<$T> {{}};
template <> struct $bare<void> : $words<{_ALIGNMENT}ull, 1, 0> {{}};
template <class $T> struct $bare<$T&> : $words<{_REFERENCE}, 1, 0> {{}};
template <class $T> struct $bare<$T&&> : $words<{_REFERENCE}, 1, 0> {{}};
template <class $T> struct $bare<$T* __restrict__> : $bare<$T*> {{}};
template <class $T> struct $bare<$T*>
: $words<($type<$T>::$flags & ~{_CONST}ull) + {_DEPTH}
         + ($strip<$T>::$const && !($type<$T>::$flags & {_RANK - _DEPTH}) ? {_INNERMOST_CONST} : 0),
         $type<$T>::$size, $type<$T>::$count> {{}};
template <class $T, decltype(sizeof(0)) $N> struct $bare<$T[$N]>
: $words<$type<$T>::$flags, $type<$T>::$size,
         $type<$T>::$count ? $type<$T>::$count + ($N - 1) * ($type<$T>::$count % {_ROW}) : $N + $N * {_ROW}> {{}};
template <class $T> struct $type : $bare<typename $strip<$T>::$plain> {{}};
template <class $T> struct $argument : $type<$T> {{}};
template <class $T> struct $argument<$T*> : $type<$T*>
{{ enum : $word {{ $flags = $word($type<$T*>::$flags) | $strip<$T>::$const }}; }};
#ifdef CUDRV_H
template <class $T, int $N> struct $argument<cudrv::view<$T, $N>> : $argument<$T*>
{{ enum : $word {{ $flags = $argument<$T*>::$flags + $N * {_RANK}ull }}; }};
#endif
template <class $T> struct $argument<$T* __restrict__> : $argument<$T*> {{}};
template <class $F> struct $kernel {{ $word $row[2] = {{1, 1}}; }};
template <class... $A> struct $kernel<void (*)($A...)> {{
    $word $row[1 + 3 * sizeof...($A)] =
        {{3 * sizeof...($A), $argument<$A>::$flags..., $argument<$A>::$size..., $argument<$A>::$count...}};
}};
#ifdef __cpp_noexcept_function_type
template <class... $A> struct $kernel<void (*)($A...) noexcept> {{
    $word $row[1 + 3 * sizeof...($A)] =
        {{3 * sizeof...($A), $argument<$A>::$flags..., $argument<$A>::$size..., $argument<$A>::$count...}};
}};
#endif
template <class $T, $word... $D> struct $variable {{
    $word $row[3 + sizeof...($D)] =
        {{2 + sizeof...($D), $word($type<$T>::$flags) | $strip<$T>::$const, $type<$T>::$size, $D...}};
}};
template <class $T, $word... $D> struct $shaped {{ typedef $variable<$T, $D...> $row; }};
template <class $T, decltype(sizeof(0)) $N, $word... $D>
struct $shaped<$T[$N], $D...> : $shaped<$T, $D..., $N> {{}};
"""


def kernel_row(index: int) -> str:
    return f"{PREFIX}kernel_{index}"


def variable_row(index: int) -> str:
    return f"{PREFIX}variable_{index}"


def address(name: str) -> str:
    """The C++ expression for a kernel's address. A name may be a cast, which selects an overload."""
    return name if re.match(r"\s*([(&]|static_cast\b)", name) else f"&{name}"


def table(kernels: Sequence[str], variables: Sequence[str] = ()) -> str:
    """The probe. Its rows follow the templates, each under a `#line` that names it for diagnostics."""
    named = [
        f"template <> struct $named<{name}> {{ enum : $word {{ $id = {index} }}; }};"
        for index, (name, _, _) in enumerate(_TYPES)
        if index >= len(_UNNAMED)
    ]
    rows = {kernel_row(i): f"cudrv_kernel<decltype({address(name)})>" for i, name in enumerate(kernels)}
    rows |= {variable_row(i): f"cudrv_shaped<decltype(::{name})>::cudrv_row" for i, name in enumerate(variables)}
    return _TEMPLATES.replace("@NAMED@", "\n".join(named)).replace("$", "cudrv_") + "".join(
        f'#line 1 "{row}"\nextern "C" {{ __device__ {ctype} {row} = {{}}; }}\n' for row, ctype in rows.items()
    )


def without_rows(module: "ptx.Module") -> str:
    """The module's text, without the probe."""
    return module.rewritten((each.span, "") for name, each in module.variables.items() if name.startswith(PREFIX))


def _ctype(flags: int, size: int, count: int, depth: int, struct: CType | None = None) -> CType:
    """Decode the words of one type. `struct` is what the debugging information says of the innermost type."""
    name, kind, lanes = _TYPES[flags & 0xFF]
    if kind == "struct":
        name = f"struct of {size} bytes"
    elif flags & _ENUM:
        name = f"enum of {name}"
    ctype = (struct or CType(name, kind, size, 1, lanes))._replace(alignment=flags // _ALIGNMENT)
    row, count = divmod(count, _ROW)
    if count:
        outer = f"[{count // row}]" * (count > row)
        ctype = ctype._replace(name=f"{ctype.name}{outer}[{row}]", size=size * count, lanes=lanes * count)
        ctype = ctype._replace(row=lanes if lanes > 1 else row)
    for level in range(depth):
        ctype = pointer_type(ctype, not level and bool(flags & _INNERMOST_CONST))
    return ctype


def _depth(flags: int) -> int:
    return flags % _RANK // _DEPTH


def structs(row: Sequence[int]) -> dict[int, bool]:
    """The positions of a kernel's parameters that lead to structs, and whether each is passed by value."""
    flags = enumerate(row[1 : 1 + row[0] // 3])
    return {position: not _depth(each) for position, each in flags if _TYPES[each & 0xFF][1] == "struct"}


def signature(request: Request, name: str, row: Sequence[int], found: Mapping[int, CType]) -> tuple[Parameter, ...]:
    """Decodes a kernel's row, given what was `found` of its `structs`. Raises CompileError if it cannot be launched."""
    count, remainder = divmod(row[0], 3)
    if remainder:
        raise not_a_kernel(name)
    names = declarations.parameter_names(request, name, count)
    parameters = []
    for position in range(count):
        flags, size, elements = row[1 + position : 1 + 3 * count : count]
        if flags & _REFERENCE:
            called = f" ({names[position]})" if names[position] else ""
            raise CompileError(
                f"Parameter {position}{called} of {name} is a reference, which a kernel cannot be given "
                "from the host. Take it by value or by pointer."
            )
        depth = _depth(flags)
        element = _ctype(flags, size, elements, max(depth - 1, 0), found.get(position))
        if rank := flags % _ALIGNMENT // _RANK:
            element, depth, flags = view_type(element, bool(flags & _CONST), rank), 0, 0
        parameters.append(Parameter(position, names[position], element, depth > 0, bool(flags & _CONST)))
    return tuple(parameters)


def not_a_kernel(name: str) -> CompileError:
    return CompileError(f"{name} is not a kernel. Define it as a `__global__ void` function.")


def variable(symbol: str, row: Sequence[int], constant: bool) -> Variable:
    """Decodes a variable's row, with its count. `constant` says that it is `__constant__`."""
    flags, size, *shape = row[1 : 1 + row[0]]
    fixed = is_const(row) and not flags & _VOLATILE
    return Variable(symbol, _ctype(flags, size, 0, _depth(flags)), tuple(shape), constant, fixed)


def is_const(row: Sequence[int]) -> bool:
    """Whether a variable's row says that its type is const."""
    return bool(row[1] & _CONST)
