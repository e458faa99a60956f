"""Each instruction gives the GPU's answer. These run on a GPU too, which checks the recorded answers."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from instruction_cases import EXACT, uniform
from instruction_runner import FLOATS, bits_of, inputs, run
from record_answers import FAMILIES, checksums

import cudrv
from cudrv._sim.translate import floats, function

LINES = Path(__file__).with_name("gpu_answers.txt").read_text().splitlines()
ANSWERS = {line[9:]: line[:8] for line in LINES if not line.startswith("#")}


def reciprocal_root(x):
    return 1 / np.sqrt(x)


# The function, and the relative and the absolute error that PTX allows it.
APPROXIMATE = {
    **{
        f"{name}{ftz}.f32": rest
        for ftz in ("", ".ftz")
        for name, *rest in (
            ("sin.approx", np.sin, 0, 2**-20.5),
            ("cos.approx", np.cos, 0, 2**-20.5),
            ("lg2.approx", np.log2, 2**-22, 2**-22),
            ("ex2.approx", np.exp2, 2**-22, 0),
            ("rcp.approx", np.reciprocal, 2**-23, 0),
            ("sqrt.approx", np.sqrt, 2**-23, 0),
            ("rsqrt.approx", reciprocal_root, 2**-22.9, 0),
            ("div.approx", np.divide, 2**-22, 0),
            ("div.full", np.divide, 2**-22, 0),
        )
    },
    "tanh.approx.f32": (np.tanh, 2**-11, 0),
    **{f"tanh.approx.f16{pair}": (np.tanh, 0, 2**-10.987) for pair in ("", "x2")},
    # PTX says 2**-8, which a GPU exceeds by a hair.
    **{f"tanh.approx.bf16{pair}": (np.tanh, 0, 2**-7.999) for pair in ("", "x2")},
    **{f"ex2.approx.f16{pair}": (np.exp2, 2**-9.9, 0) for pair in ("", "x2")},
    **{f"ex2.approx.ftz.bf16{pair}": (np.exp2, 2**-7, 0) for pair in ("", "x2")},
    "rsqrt.approx.f64": (reciprocal_root, 2**-51, 0),
    "rsqrt.approx.ftz.f64": (reciprocal_root, 2**-19, 0),
    "rcp.approx.ftz.f64": (np.reciprocal, 2**-19, 0),
}
APPROXIMATE_CASES = [uniform(*name.rsplit(".", 1), 1 + name.startswith("div"))[1] for name in APPROXIMATE]


@pytest.fixture(autouse=True)
def _same_generation():
    if cudrv.device().compute_capability != (9, 0):
        pytest.skip("the answers are those of compute capability 9.0")


@pytest.mark.parametrize("family", FAMILIES)
def test_exact_instructions(family):
    assert [name for name, checksum in checksums(family).items() if checksum != ANSWERS.get(name)] == []


def numbers(words, kind):
    single = kind.removesuffix("x2")
    return words.astype(f"u{bits_of(kind) // 8}").view(FLOATS[single]).astype(np.float64)


@pytest.fixture(scope="module")
def approximations():
    return dict(zip(APPROXIMATE, run(APPROXIMATE_CASES), strict=True))


@pytest.mark.parametrize("name", APPROXIMATE)
@np.errstate(all="ignore")
def test_approximate_instructions(approximations, name):
    exact, relative, absolute = APPROXIMATE[name]
    kind, flushes = name.rpartition(".")[2], ".ftz" in name
    info = ml_dtypes.finfo(FLOATS[kind.removesuffix("x2")])
    tiny, largest = float(info.tiny), float(info.max)
    sources = [numbers(inputs(kind, position), kind) for position in range(1 + name.startswith("div"))]
    sources = [np.where(flushes & (abs(x) < tiny), x * 0, x) for x in sources]
    got, expected = numbers(approximations[name][0], kind), exact(*sources)
    # The errors are documented for these arguments only.
    judged = np.ones(len(got), bool)
    if name.startswith(("sin", "cos")):
        judged = ~np.isfinite(sources[0]) | (abs(sources[0]) <= 2 * np.pi)
    elif name.startswith("div.approx"):
        judged = ~(abs(sources[1]) > 2.0**126)
    error = relative * abs(expected) + absolute + (tiny if flushes else float(info.smallest_subnormal))
    overflows = np.isinf(got) & (np.sign(got) * expected + error > largest)
    close = np.isfinite(expected) & (abs(got - expected) <= error)
    right = close | overflows | (got == expected) | (np.isnan(got) & np.isnan(expected))
    assert [(*(x[i] for x in sources), got[i]) for i in np.flatnonzero(judged & ~right)[:5]] == []


def test_every_supported_opcode_has_a_case():
    """Those that are left need a whole program, and texture_cases.py, test_programs.py and tests/sim have them."""
    texts = [*APPROXIMATE_CASES, *(text for family in EXACT.values() for text in family.values())]
    tested = set(re.findall(r"[a-z]\w*", re.sub(r"\.[\w:]+|<.*?>", "", " ".join(texts))))
    untested = (set(function.HANDLERS) | set(floats.handles)) - tested - {"observe"}  # which is our own
    assert untested == {"call", "ret", "exit", "trap", "brkpt", "alloca", "tex", "suld", "sust"}
