"""The log, the PTX and the warnings."""

import warnings

import numpy as np
import pytest

import cudrv
from cudrv._compile import builds

SOURCE = """__device__ int f(int x) { if (x) return 1; }
__global__ void k(int* o) { int unused;
    int u; o[1] = u; o[0] = f(o[0]); }
"""


def heard(action):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        result = action()
    return result, [each for each in seen if each.category is cudrv.CompileWarning]


def test_a_cache_hit_has_all_that_the_build_had(compiler, monkeypatch):
    for hits in (0, 1):
        monkeypatch.setattr(builds, "_table", type(builds._table)())
        before = builds.counters()[1]
        k, seen = heard(lambda: cudrv.kernel(SOURCE, compiler=compiler).compile("sm_90"))
        assert builds.counters()[1] - before >= hits
        assert [str(each.message).split(": ")[0] for each in seen] == ["<kernel>:1", "<kernel>:3"]
        assert {each.filename for each in seen} == {__file__}
        assert "int u; o[1] = u;" in str(seen[1].message)
        assert '"unused" was declared but never referenced' in k.log
        assert ".entry _Z1kPi" in k.ptx
        assert "cudrv_probe" not in k.ptx


def test_a_launch_warns_once(state, needs_nvrtc):
    k, x = cudrv.kernel(SOURCE + "// launched"), np.ones(2, np.int32)
    _, seen = heard(lambda: [k[1, 1](x), k[1, 1](x)])
    assert [each.filename for each in seen] == [__file__] * 2
    assert "pmevent" not in k.log + str(seen[0].message)


def test_the_advice_silences_a_warning(state, needs_nvrtc):
    options = ["--diag-suppress=940", "--diag-suppress=549"]
    _, seen = heard(lambda: cudrv.kernel(SOURCE).compile("sm_90"))
    assert all(option in str(each.message) for option, each in zip(options, seen, strict=True))
    assert not heard(lambda: cudrv.kernel(SOURCE, options=options).compile())[1]


def test_a_template_has_no_ptx():
    with pytest.raises(cudrv.CompileError, match="has no ptx until a call decides T"):
        _ = cudrv.kernel("template <class T> __global__ void k(T* x) {}").ptx
