"""The standard headers that cudrv supplies to NVRTC."""

import pytest

from cudrv._compile import shims, toolkit
from cudrv._errors import CompileError

EVERY = sorted(name for name in shims.HEADERS if not name.startswith("cudrv_"))
COMPLEX = "abs acos acosh asin asinh atan atanh cos cosh exp log log10 sin sinh sqrt tan tanh"
BODY = """
    $complex<float> z = $polar(o[0], o[1]);
    z = $pow(z, 2.0f) + $pow(2.0f, z) + $pow(z, z) + $conj(z);
    $array<$int32_t, 2> a = {1, 2};
    $tuple<int, float> t = $make_tuple($get<0>(a), $numeric_limits<float>::max());
    auto [i, x] = $pair<int, float>($get<0>(t), $move(o[2]));
    $pair<int, int> p = $make_pair(i, int($is_same_v<$remove_cv_t<const int>, int>));
    $swap(p.first, p.second);
    o[0] = $pow(x, 2) + $fabs(x) + $floor(x) + $isnan(x) + $abs(p.first) + $norm(z) + $tuple_size<decltype(t)>::value;
""" + "".join(f"z += ${name}(z) + ${name}(o[0]) + float(${name}(double(o[1])));\n" for name in COMPLEX.split())


def source(headers, body, outside=""):
    includes = "".join(f"#include <{name}>\n" for name in headers)
    return f"{includes}{outside}\n__global__ void k(float* o) {{ {body} }}"


@pytest.fixture
def compiles(build):
    return lambda *parts: build(source(*parts), arch="compute_90")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("outside", "prefix"), [("", "std::"), ("using namespace std;", "")])
def test_all_of_them_together(compiles, order, outside, prefix):
    compiles(EVERY[::order], BODY.replace("$", prefix), outside)


@pytest.mark.parametrize("headers", [["cmath", "complex"], ["complex", "cstdlib"], ["complex", "cuda_runtime.h"]])
def test_complex_functions_survive_another_header(compiles, headers):
    compiles(headers, "*o = std::abs(std::exp(std::complex<float>(*o))) + std::abs(*o);")


@pytest.mark.parametrize("headers", [["cmath", "complex"], ["limits", "cuda/std/cmath"]])
def test_using_namespace_std_leaves_the_built_in_functions_usable(compiles, headers):
    compiles(headers, "*o = sqrt(move(*o));", "using namespace std;")


@pytest.mark.parametrize("outside", ["", "using namespace std;"])
def test_all_that_libcuxx_declares_is_in_std(compiles, outside):
    compiles(["utility", "cuda/std/optional"], "std::optional<float> x = *o; *o = *x;", outside)


def test_a_mistake_is_not_buried_under_ambiguities(compiles):
    with pytest.raises(CompileError, match='"typo" is undefined') as caught:
        compiles(["complex"], "*o = sqrt(move(*o)) + typo;", "using namespace std;")
    assert "more than one" not in str(caught.value)


def test_offsetof_takes_an_index_that_is_not_constant(compiles):
    compiles(["cstddef", "array"], "*o = offsetof(S, b[int(*o)]);", "struct S { int a, b[2]; };")


@pytest.mark.parametrize("before", [[], ["limits", "array"]])
def test_the_c_librarys_macros(build, compiler, before):
    facts = [
        "offsetof(S, b) == 8 && offsetof(S, b[1]) == 16 && sizeof(std::nullptr_t) == 8",
        "PTRDIFF_MAX == INT64_MAX && PTRDIFF_MIN == INT64_MIN && INTPTR_MIN == INT64_MIN",
        "INTMAX_MIN == INT64_MIN && UINTMAX_MAX == UINT64_MAX && INTMAX_C(1) << 62 > 0 && UINTMAX_C(1) << 63 > 0",
        "INT_LEAST8_MIN == -128 && UINT_LEAST16_MAX == 65535 && UINT_FAST32_MAX == uint_fast32_t(-1)",
        "sizeof(PRId64) > 2 && sizeof(PRIxPTR) > 2 && sizeof(PRIuMAX) > 2 && sizeof(PRIiFAST64) > 2",
        "PRIu32[0] == 'u' && PRIX16[0] == 'X' && PRIoLEAST8[0] == 'o'",
        "FLT_MAX_10_EXP == 38 && DBL_MIN_10_EXP == -307 && FLT_TRUE_MIN > 0 && DBL_TRUE_MIN > 0",
    ]
    outside = "struct S { int a; double b[2]; };\n" + "".join(f"static_assert({fact});\n" for fact in facts)
    build(source([*before, "cstddef", "cinttypes", "cfloat"], "", outside), arch="compute_90", compiler=compiler)


def test_an_old_libcuxx_reaches_its_own_parts_by_their_standard_names(build, tmp_path, monkeypatch):
    parts = tmp_path / "cuda/std/detail/libcxx/include"
    parts.mkdir(parents=True)
    (parts / "limits").write_text('#include "climits"')
    (parts / "climits").write_text("#define ITS_OWN 1")
    monkeypatch.setattr(toolkit, "header_directories", lambda library: [str(tmp_path)])
    text = "#include <cuda/std/detail/libcxx/include/limits>\n#include <climits>\n"
    assert (
        build(text + "__global__ void k(char (*x)[ITS_OWN + CHAR_BIT]) {}").kernels["k"].signature[0].element.size == 9
    )
