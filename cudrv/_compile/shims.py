"""Stand-ins for the standard headers that people include by habit, since NVRTC has none.

NVRTC already declares the device's math functions, printf, malloc, memcpy and assert, so most of these only
add types, constants and the `std::` names.
"""


def _using(names: str, space: str = "") -> str:
    return "namespace std {\n" + "".join(f"using {space}::{name};\n" for name in names.split()) + "}\n"


def _defines(**values: object) -> str:
    return "".join(f"#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in values.items())


def _stdint() -> str:
    # As libcu++ has them under NVRTC, so that both can be included.
    widths = {8: "char", 16: "short", 32: "int", 64: "long long"}
    types = {f"int{family}{bits}_t": base for bits, base in widths.items() for family in ("", "_least")}
    types |= {f"int_fast{bits}_t": base for bits, base in widths.items()}
    types |= {"intptr_t": "long long", "intmax_t": "long long"}
    text = "".join(f"typedef signed {base} {name}; typedef unsigned {base} u{name};\n" for name, base in types.items())
    for bits in widths:
        signed, unsigned = {32: ("", "U"), 64: ("LL", "ULL")}.get(bits, ("", ""))
        text += _defines(
            **{
                f"INT{bits}_MAX": f"{2 ** (bits - 1) - 1}{signed}",
                f"INT{bits}_MIN": f"(-INT{bits}_MAX - 1)",
                f"UINT{bits}_MAX": f"{2**bits - 1}{unsigned}",
            }
        )
        for name, suffix in ((f"INT{bits}_C", signed), (f"UINT{bits}_C", unsigned)):
            text += f"#ifndef {name}\n#define {name}(x) x{'##' * bool(suffix)}{suffix}\n#endif\n"
    text += _defines(SIZE_MAX="UINT64_MAX", INTPTR_MAX="INT64_MAX", UINTPTR_MAX="UINT64_MAX")
    return text + _using(" ".join(f"{name} u{name}" for name in types))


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
    FLT_EPSILON="1.1920928955078125e-7F",
    FLT_MIN="1.1754943508222875e-38F",
    FLT_MAX="3.4028234663852886e38F",
    DBL_MANT_DIG=53,
    DBL_DIG=15,
    DBL_MIN_EXP="(-1021)",
    DBL_MAX_EXP=1024,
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

_C_HEADERS = {
    # NVRTC defines `assert` before the source can define NDEBUG.
    "assert": "#ifdef NDEBUG\n#undef assert\n#define assert(...) ((void)0)\n#endif\n",
    "float": _FLOAT,
    "inttypes": "#include <stdint.h>\n",
    "limits": _LIMITS,
    "math": _MATH,
    "stdbool": "",
    "stddef": _defines(NULL=0) + _using("size_t ptrdiff_t"),
    "stdint": _STDDEF + _stdint(),
    "stdio": _STDDEF + _using("printf"),
    "stdlib": _STDDEF
    + "typedef unsigned uint; typedef unsigned short ushort;\n"
    + _using("abs labs llabs malloc free"),
    "string": _STDDEF + _using("memcpy memset"),
}
_FROM_LIBCUXX = ("array", "complex", "limits", "tuple", "type_traits", "utility")

HEADERS = {
    **{f"{name}.h": f"#pragma once\n{text}" for name, text in _C_HEADERS.items()},
    **{f"c{name}": f"#include <{name}.h>\n" for name in _C_HEADERS},
    **{
        name: f"#pragma once\n#include <cuda/std/{name}>\nnamespace std {{ using namespace ::cuda::std; }}\n"
        for name in _FROM_LIBCUXX
    },
    # The device half of these is built into NVRTC; with nvcc they also bring the C library's constants.
    **dict.fromkeys(
        ("cuda.h", "cuda_runtime.h", "device_launch_parameters.h"),
        "#include <limits.h>\n#include <math.h>\n#include <stdlib.h>\n",
    ),
}
