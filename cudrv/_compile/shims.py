"""Stand-ins for the standard headers that people include by habit, since NVRTC has none.

NVRTC already declares the device's math functions, printf, malloc, memcpy and assert, so most of these only
add types, constants and the `std::` names. Where no one form of a header suits every source, the log of a failed
compile selects the other (`remedies`).
"""

import re


def _using(names: str, space: str = "") -> str:
    return "namespace std {\n" + "".join(f"using {space}::{name};\n" for name in names.split()) + "}\n"


def _defines(**values: object) -> str:
    return "".join(f"#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in values.items())


# As libcu++ has them under NVRTC, so that both can be included.
_WIDTHS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_INTEGERS = {f"{family}{bits}": bits for bits in _WIDTHS for family in ("", "_LEAST", "_FAST")} | {"PTR": 64, "MAX": 64}


def _stdint() -> str:
    types = {f"int{name.lower()}_t": _WIDTHS[bits] for name, bits in _INTEGERS.items()}
    text = "".join(f"typedef signed {base} {name}; typedef unsigned {base} u{name};\n" for name, base in types.items())
    for name, bits in _INTEGERS.items():
        signed, unsigned = {32: ("", "U"), 64: ("LL", "ULL")}.get(bits, ("", ""))
        text += _defines(
            **{
                f"INT{name}_MAX": f"{2 ** (bits - 1) - 1}{signed}",
                f"INT{name}_MIN": f"(-INT{name}_MAX - 1)",
                f"UINT{name}_MAX": f"{2**bits - 1}{unsigned}",
            }
        )
        if name.isdigit() or name == "MAX":
            for macro, suffix in ((f"INT{name}_C", signed), (f"UINT{name}_C", unsigned)):
                text += f"#ifndef {macro}\n#define {macro}(x) x{'##' * bool(suffix)}{suffix}\n#endif\n"
    text += _defines(SIZE_MAX="UINT64_MAX", PTRDIFF_MIN="INT64_MIN", PTRDIFF_MAX="INT64_MAX")
    return text + _using(" ".join(f"{name} u{name}" for name in types))


def _formats() -> str:
    return "".join(
        _defines(**{f"PRI{letter}{name.lstrip('_')}": f'"{"ll" * (bits == 64)}{letter}"'})
        for name, bits in _INTEGERS.items()
        for letter in "diouxX"
    )


_MATH_FUNCTIONS = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs fdim floor
    fma fmax fmin fmod frexp hypot ilogb ldexp lgamma llrint llround log log10 log1p log2 logb lrint lround
    modf nearbyint nextafter pow remainder remquo rint round scalbn sin sinh sqrt tan tanh tgamma trunc
"""
_MATH = _defines(
    INFINITY="__builtin_bit_cast(float, 0x7f800000)",
    HUGE_VALF="__builtin_bit_cast(float, 0x7f800000)",
    HUGE_VAL="((double)HUGE_VALF)",
    NAN="__builtin_bit_cast(float, 0x7fc00000)",
    M_E=2.718281828459045,
    M_LOG2E=1.4426950408889634,
    M_LOG10E=0.4342944819032518,
    M_LN2=0.6931471805599453,
    M_LN10=2.302585092994046,
    M_PI=3.141592653589793,
    M_PI_2=1.5707963267948966,
    M_PI_4=0.7853981633974483,
    M_1_PI=0.3183098861837907,
    M_2_PI=0.6366197723675814,
    M_2_SQRTPI=1.1283791670955126,
    M_SQRT2=1.4142135623730951,
    M_SQRT1_2=0.7071067811865476,
) + _using(" ".join(f"{name} {name}f" for name in _MATH_FUNCTIONS.split()) + " abs isfinite isinf isnan signbit")

_FLOAT = _defines(
    FLT_RADIX=2,
    FLT_MANT_DIG=24,
    FLT_DIG=6,
    FLT_MIN_EXP="(-125)",
    FLT_MAX_EXP=128,
    FLT_MIN_10_EXP="(-37)",
    FLT_MAX_10_EXP=38,
    FLT_DECIMAL_DIG=9,
    FLT_TRUE_MIN="1.401298464324817e-45F",
    FLT_EPSILON="1.1920928955078125e-7F",
    FLT_MIN="1.1754943508222875e-38F",
    FLT_MAX="3.4028234663852886e38F",
    DBL_MANT_DIG=53,
    DBL_DIG=15,
    DBL_MIN_EXP="(-1021)",
    DBL_MAX_EXP=1024,
    DBL_MIN_10_EXP="(-307)",
    DBL_MAX_10_EXP=308,
    DBL_DECIMAL_DIG=17,
    DBL_TRUE_MIN="4.9406564584124654e-324",
    DBL_EPSILON=2.220446049250313e-16,
    DBL_MIN=2.2250738585072014e-308,
    DBL_MAX=1.7976931348623157e308,
)
_LIMITS = _defines(
    CHAR_BIT=8,
    SCHAR_MIN="(-128)",
    SCHAR_MAX=127,
    UCHAR_MAX=255,
    CHAR_MIN="(char(-1) < 0 ? -128 : 0)",
    CHAR_MAX="(char(-1) < 0 ? 127 : 255)",
    SHRT_MIN="(-32768)",
    SHRT_MAX=32767,
    USHRT_MAX=65535,
    INT_MIN="(-INT_MAX - 1)",
    INT_MAX=2**31 - 1,
    UINT_MAX=f"{2**32 - 1}U",
    LONG_MIN="(-LONG_MAX - 1)",
    LONG_MAX=f"{2**63 - 1}L",
    ULONG_MAX=f"{2**64 - 1}UL",
    LLONG_MIN="(-LLONG_MAX - 1)",
    LLONG_MAX=f"{2**63 - 1}LL",
    ULLONG_MAX=f"{2**64 - 1}ULL",
)
_STDDEF = "#include <stddef.h>\n"
# libcu++'s own is no constant. An NVRTC without the built-in has one form that is, and one that takes any index.
_OFFSETOF = """
#undef offsetof
#ifdef __has_builtin
#if __has_builtin(__builtin_offsetof)
#define offsetof(type, member) __builtin_offsetof(type, member)
#endif
#endif
#if !defined(offsetof) && defined(CUDRV_VARIABLE_OFFSETS)
#define offsetof(type, member) ((::size_t)((char*)&((type*)0)->member - (char*)0))
#elif !defined(offsetof)
#define offsetof(type, member) ((::size_t)__INTADDR__(&((type*)0)->member))
#endif
"""

_FROM_LIBCUXX = ("array", "complex", "limits", "tuple", "type_traits", "utility")
_JOIN = "#include <cudrv_complex_math.h>\n"
_COMPLEX_FUNCTIONS = "acos acosh asin asinh atan atanh cos cosh exp log log10 pow sin sinh sqrt tan tanh"


def _complex_overloads(group: str, names: str) -> str:
    """Once std has the built-in functions of a group, they hide libcu++'s, so those for complex are put back.

    These are less specialised than the originals, which a call may also find through its arguments.
    """
    overloads = "".join(
        "template <class... __A, class = ::cuda::std::enable_if_t<::cudrv_any_complex<__A...>::value>>\n"
        f"__device__ auto {name}(const __A&... __a) -> decltype(::cuda::std::{name}(__a...))\n"
        f"{{ return ::cuda::std::{name}(__a...); }}\n"
        for name in names.split()
    )
    return (
        f"#if defined(CUDRV_COMPLEX) && defined(CUDRV_{group}) && !defined(CUDRV_COMPLEX_{group})\n"
        f"#define CUDRV_COMPLEX_{group}\nnamespace std {{\n{overloads}}}\n#endif\n"
    )


_COMPLEX = """
template <class... __A> struct cudrv_any_complex : ::cuda::std::false_type {};
template <class __T, class... __A> struct cudrv_any_complex<__T, __A...> : cudrv_any_complex<__A...> {};
template <class __T, class... __A>
struct cudrv_any_complex<::cuda::std::complex<__T>, __A...> : ::cuda::std::true_type {};
#define CUDRV_COMPLEX
"""

_PREDICATES = """
    abstract arithmetic array assignable base_of class compound const constructible convertible copy_assignable
    copy_constructible default_constructible destructible empty enum final floating_point function fundamental
    integral invocable invocable_r lvalue_reference member_pointer move_assignable move_constructible null_pointer
    object pointer polymorphic reference rvalue_reference same scalar signed standard_layout trivial
    trivially_copyable trivially_destructible union unsigned void volatile
"""
_VALUE_TRAITS = [
    *(f"is_{name}" for name in _PREDICATES.split()),
    *("alignment_of", "conjunction", "disjunction", "extent", "negation", "rank"),
]
_TYPE_TRAITS = """
    add_const add_cv add_lvalue_reference add_pointer add_rvalue_reference add_volatile common_type conditional decay
    enable_if invoke_result make_signed make_unsigned remove_all_extents remove_const remove_cv remove_extent
    remove_pointer remove_reference remove_volatile underlying_type
"""
_OTHER_NAMES = """
    apply arg array as_const bool_constant complex conj declval exchange false_type forward_as_tuple get ignore imag
    index_sequence index_sequence_for integer_sequence integral_constant make_from_tuple make_index_sequence
    make_integer_sequence make_pair make_tuple norm numeric_limits pair polar proj real swap tie true_type
    tuple tuple_cat tuple_element_t tuple_size_v void_t
"""
# A using-directive gives std all of libcu++. But after `using namespace std`, libcu++'s sqrt(float) and move are
# then rivals of the built-in ones, so such a source gets the standard names one by one.
_BY_NAME = (
    "".join(f"#include <cuda/std/{name}>\n" for name in _FROM_LIBCUXX)
    + "#include <math.h>\n#include <stdint.h>\n"
    + _using(" ".join(f"{name} {name}_v" for name in _VALUE_TRAITS), "::cuda::std")
    + _using(" ".join(f"{name} {name}_t" for name in _TYPE_TRAITS.split()), "::cuda::std")
    + _using(_OTHER_NAMES, "::cuda::std")
)


def _from_libcuxx(name: str) -> str:
    return (
        f"#pragma once\n#include <cuda/std/{name}>\n#ifdef CUDRV_STD_BY_NAME\n#include <cudrv_std.h>\n#else\n"
        "namespace std { using namespace ::cuda::std; }\n#endif\n"
    ) + (_COMPLEX + _JOIN) * (name == "complex")


def remedies(log: str) -> list[str]:
    """Options that select other forms of these headers, which may cure the errors in `log`."""
    rivals = re.search(r"more than one instance of.*(\n +function .*)*cuda::std::", log) is not None
    variable_offset = "must have a constant value" in log and "offsetof" in log
    return ["-DCUDRV_STD_BY_NAME"] * rivals + ["-DCUDRV_VARIABLE_OFFSETS"] * variable_offset


_C_HEADERS = {
    # NVRTC defines `assert` before the source can define NDEBUG.
    "assert": "#ifdef NDEBUG\n#undef assert\n#define assert(...) ((void)0)\n#endif\n",
    "float": _FLOAT,
    "inttypes": "#include <stdint.h>\n" + _formats(),
    "limits": _LIMITS,
    "math": _MATH + "#define CUDRV_MATH\n#define CUDRV_ABS\n" + _JOIN,
    "stdbool": "",
    "stddef": _defines(NULL=0)
    + _OFFSETOF
    + _using("size_t ptrdiff_t")
    + "namespace std { typedef decltype(nullptr) nullptr_t; }\n",
    "stdint": _STDDEF + _stdint(),
    "stdio": _STDDEF + _using("printf"),
    "stdlib": _STDDEF
    + "typedef unsigned uint; typedef unsigned short ushort;\n"
    + _using("abs labs llabs malloc free")
    + "#define CUDRV_ABS\n"
    + _JOIN,
    "string": _STDDEF + _using("memcpy memset"),
}

HEADERS = {
    **{f"{name}.h": f"#pragma once\n{text}" for name, text in _C_HEADERS.items()},
    **{f"c{name}": f"#include <{name}.h>\n" for name in _C_HEADERS},
    **{name: _from_libcuxx(name) for name in _FROM_LIBCUXX},
    "cudrv_std.h": f"#pragma once\n{_BY_NAME}",
    "cudrv_complex_math.h": _complex_overloads("ABS", "abs") + _complex_overloads("MATH", _COMPLEX_FUNCTIONS),
    # The device half of these is built into NVRTC; with nvcc they also bring the C library's constants.
    **dict.fromkeys(
        ("cuda.h", "cuda_runtime.h", "device_launch_parameters.h"),
        "#include <limits.h>\n#include <math.h>\n#include <stdlib.h>\n",
    ),
}
