"""Structs, whose fields come from the compiler; lists of arrays; rows; and 8-bit floats."""

import ctypes
import dataclasses
import pickle
import runpy
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from shared_kernels import is_repeated

import cudrv
import cudrv.embed

pytestmark = pytest.mark.usefixtures("state")

SOURCE = r"""
#include <cudrv.h>
struct Pair { float re, im; };
struct Tag { short id; };
namespace physics { struct Particle : Tag { Pair at[2]; double mass; char name[3]; bool alive; }; }
struct Unseen { int count; float weight; };
enum class Mode { add, subtract };
struct Job { const float* x; cudrv::view<float, 1> y; Pair by; int extra[2]; Mode mode; Unseen* unseen; };
struct Flags { unsigned low : 3, high : 7; union { int i; float f; }; float* both[2]; };
struct Node { Node* next; float* both[2]; };
__global__ void weigh(const physics::Particle* p, double* out) { *out = p[1].mass + p[1].at[1].im + p[1].id; }
__global__ void imaginary(const Pair* p, Pair q, float* out) { *out = p[1].im + q.im; }
__global__ void work(Job job) {
    for (int i = 0; i < job.y.shape[0]; i++)
        job.y(i) += (job.mode == Mode::add ? 1 : -1) * (job.x[i] * job.by.re + job.by.im + job.extra[1]);
}
__global__ void flags(Flags f, int* out) { *out = f.high + f.i; }
__global__ void node(Node n) { *n.both[1] += *n.both[0]; }
__global__ void gather(const float* const* from, float** to, int n) { for (int i = 0; i < n; i++) *to[i] += *from[i]; }
__global__ void pixel(const uchar4* image, int* out) { *out = image[1].x; }
__global__ void row(const float m[][4], float* out) { *out = m[1][0]; }
__global__ void block(const float m[][2][3], float* out) { *out = m[0][1][0]; }
"""
m = cudrv.module(SOURCE, ["weigh", "imaginary", "work", "flags", "node", "gather", "pixel", "row", "block"])
PAIR = [("re", "f4"), ("im", "f4")]
FIELDS = [("id", "i2"), ("at", PAIR, 2), ("mass", "f8"), ("name", "S3"), ("alive", "?")]


def weigh(dtype):
    particles, out = np.zeros(2, dtype), np.zeros(1)
    particles["mass"][1] = 5
    m["weigh"][1, 1](particles, out)
    return out[0]


def test_the_signature_has_the_real_dtype_and_name():
    particles = m["weigh"].signature[0]
    assert particles.ctype == "const Particle*" and particles.dtype == np.dtype(FIELDS, align=True)
    p, out = np.zeros(2, particles.dtype), np.zeros(1)
    p["id"], p["mass"], p["at"]["im"][1, 1] = 100, 20, 3
    m["weigh"][1, 1](p, out)
    assert out[0] == 123
    assert m["work"].signature[0].dtype.names == ("x", "y", "by", "extra", "mode", "unseen")


@pytest.mark.parametrize(
    "fields",
    [
        [("a", "i2"), ("b", "f4", 4), ("mass", "f8"), ("c", "u1", 3), ("d", "?")],
        [("id", "i2"), ("padding", "V2"), ("at", "c8", 2), *FIELDS[2:]],
        [("id", ">i2"), ("at", ">f4", (2, 2)), ("mass", ">f8"), *FIELDS[3:]],
    ],
)
def test_other_names_and_types_with_the_same_bytes_pass(fields):
    assert weigh(np.dtype(fields, align=True)) == 5


@pytest.mark.parametrize(
    ("dtype", "message"),
    [
        (np.dtype(FIELDS), r"`at` is at offset 4, but got `at` at offset 2"),
        (np.dtype([*FIELDS[:2], ("mass", "i8"), *FIELDS[3:]], align=True), "`mass` is double at offset 24.*int64"),
        (np.dtype([("id", "u2"), *FIELDS[1:]], align=True), "`id` is short"),
        (np.dtype([FIELDS[0], ("at", PAIR[::-1], 2), *FIELDS[2:]], align=True), "`im` is at offset 8.*at offset 4"),
        (np.dtype(FIELDS[:-1], align=True), "`alive` is bool at offset 35, but got nothing"),
        (np.dtype([*FIELDS, ("more", "f8")], align=True), "takes 40 bytes, but got a struct of 48"),
    ],
)
def test_the_first_wrong_field_is_named_with_the_fix(dtype, message):
    with pytest.raises(TypeError, match=message + r".*k\.signature\[0\]\.dtype"):
        weigh(dtype)


def test_plain_dtypes_records_and_ctypes_structures_are_checked_too():
    def structure(*fields):
        return type("Pair", (ctypes.Structure,), {"_fields_": fields})(1, 2)

    launch, pairs, out = m["imaginary"][1, 1], np.array([0, 30j], np.complex64), np.zeros(1, np.float32)
    good = structure(("x", ctypes.c_float), ("y", ctypes.c_float)), np.array((1, 2), PAIR)[()], np.complex64(1 + 2j)
    for by_value in good * 3:
        launch(pairs, by_value, out)
        assert out[0] == 32
    launch(pairs.view("V8"), good[0], out)
    for wrong in (structure(("re", ctypes.c_float), ("im", ctypes.c_int)), np.array((1, 2), PAIR[::-1])[()]):
        with pytest.raises(TypeError, match=r"Parameter 1.*`im`"):
            launch(pairs, wrong, out)
    with pytest.raises(TypeError, match=r"`re` is float at offset 0, but got float64"):
        launch(pairs.view(np.float64), good[0], out)


@dataclasses.dataclass
class Job:
    x: object
    y: object
    by: object
    extra: object
    mode: int
    unseen: object


class Pair(NamedTuple):
    im: float
    re: float


def job(**changes):
    x, y = np.arange(3, dtype=np.float32), np.zeros(3, np.float32)
    return {"x": x, "y": y, "by": {"re": 2, "im": 0.5}, "extra": [0, 10], "mode": 0, "unseen": None} | changes


@pytest.mark.parametrize("form", [dict, Job])
@pytest.mark.parametrize("x_on_device", [False, True])
@pytest.mark.parametrize("y_on_device", [False, True])
def test_arrays_inside_a_dict_or_a_dataclass_are_arguments_like_any_other(form, x_on_device, y_on_device):
    fields = job(by=Pair(0.5, 2)) if form is Job else job()
    fields["x"] = cudrv.asarray(fields["x"]) if x_on_device else fields["x"]
    fields["y"] = cudrv.asarray(fields["y"])[::-1] if y_on_device else fields["y"]
    assert is_repeated(lambda: m["work"][1, 1](form(**fields)))
    assert np.asarray(fields["y"]).tolist() == [42, 50, 58]
    m["work"][1, 1](form(**fields | {"mode": 1, "extra": np.array([0, 1])}))
    assert np.asarray(fields["y"]).tolist() == [40.5, 46.5, 52.5]


def test_held_arrays_in_a_dict_a_list_or_for_vectors_stay_on_the_device():
    fields, image, out = job(), np.ones((2, 2, 4), np.uint8), np.zeros(1, np.int32)
    x, y = fields["x"], fields["y"]
    with cudrv.run(x, y, image, out):
        before = cudrv.stats().downloads
        assert is_repeated(lambda: m["work"][1, 1](fields))
        assert is_repeated(lambda: m["gather"][1, 1]([y], [x], 1))
        assert is_repeated(lambda: m["pixel"][1, 1](image, out))
        assert cudrv.stats().downloads == before
        m["work"][1, 1](job(extra=out.repeat(2), y=x, x=y, by={"re": 0, "im": 0}))
    assert (x.tolist(), y.tolist()) == ([169, 2, 3], [42, 50, 58])


def test_a_const_field_is_not_brought_back():
    before = cudrv.stats().bytes_downloaded
    m["work"][1, 1](job())
    assert cudrv.stats().bytes_downloaded == before + 12


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({name: value for name, value in job().items() if name != "mode"}, "no value.*`mode`"),
        (job(mdoe=1), "no field `mdoe`"),
        ({name.replace("mode", "node"): value for name, value in job().items()}, "`node`. Did you mean mode"),
        (job(mode=0.5), "field `mode`: got the float"),
        (job(by={"re": 1, "im": "2"}), "field `by`: field `im`"),
        (job(extra=[1]), "field `extra`: it takes 2 items, but got 1"),
        (job(x=np.zeros(3)), "field `x`: it takes float32, but the array is float64"),
        (job(unseen=np.zeros(1, "f4,i4")), r"field `unseen`: its field `count` is int.*np\.dtype\("),
    ],
)
def test_a_missing_extra_or_wrong_field_is_named_even_when_warm(fields, message):
    assert is_repeated(lambda: m["work"][1, 1](job()))
    with pytest.raises(TypeError, match=rf"Parameter 0 \(Job job\) of work: .*{message}"):
        m["work"][1, 1](fields)


def test_bit_fields_and_unions_come_from_ctypes():
    class Flags(ctypes.Structure):
        _fields_ = (
            ("low", ctypes.c_uint, 3),
            ("high", ctypes.c_uint, 7),
            ("i", ctypes.c_int),
            ("both", ctypes.POINTER(ctypes.c_float) * 2),
        )

    m["flags"][1, 1](Flags(1, 100, 20), out := np.zeros(1, np.int32))
    assert out[0] == 120
    with pytest.raises(TypeError, match=r"low,high are bit-fields.*ctypes"):
        m["flags"][1, 1]({"low": 1}, out)


def test_an_array_of_pointers_in_a_struct_that_points_to_itself():
    a, b = cudrv.asarray(np.ones(1, np.float32)), np.zeros(1, np.float32)
    assert is_repeated(lambda: m["node"][1, 1]({"next": None, "both": [a, b]}))
    assert b[0] == 4


def test_unusual_structs_are_described():
    k = cudrv.kernel(
        r"""
        struct Empty {};
        struct Abstract { __device__ virtual int f() = 0; };
        #pragma pack(push, 1)
        struct Packed { char c; double d; };
        #pragma pack(pop)
        struct Base { int a; };
        class Derived : Base { [[no_unique_address]] Empty e; int a; short p;
            char text[2][3]; Base* hidden; };
        __global__ void k(Abstract* a, Packed p, Derived d, const char names[][4]) {}""",
        options=["-std=c++20"],
    )
    abstract, packed, derived, _ = k.signature
    assert (abstract.dtype, packed.dtype) == (np.dtype("V8"), np.dtype([("c", "i1"), ("d", "f8")]))
    assert derived.dtype.names == ("a", "a_", "p", "text", "hidden") and derived.dtype["text"] == ("S3", (2,))
    fields = {"c": 1, "d": 2}, {"a": 1, "a_": 2, "p": 3, "text": ["ab", b"cde"], "hidden": None}
    k[1, 1](None, *fields, np.array([b"four"]))
    with pytest.raises(TypeError, match=r"strings are 4 bytes, not 3.*astype\('S4'\)"):
        k[1, 1](None, *fields, np.array([b"one"]))


def test_fields_are_embedded_and_pickled(tmp_path):
    source = "struct P { short a; float* out; }; __global__ void k(P p) { *p.out = p.a; }"
    cudrv.embed.write(source, ["k"], tmp_path / "made.py", arch=["sm_75"], include_source=False)
    k = pickle.loads(pickle.dumps(runpy.run_path(tmp_path / "made.py")["k"]))
    k[1, 1]({"a": 7, "out": (out := np.zeros(1, np.float32))})
    assert out[0] == 7 and k.signature[0].ctype == "P"


@pytest.mark.parametrize("flags", ["check", "check-host"])
def test_the_checks_accept_views_structs_and_lists(flags, recwarn):
    cudrv.configure(flags=flags)
    fields, total = job(y=cudrv.zeros(6, np.float32)[::-2]), np.zeros(1, np.float32)
    m["work"][1, 1](fields)
    m["gather"][1, 1]([fields["y"][2:], np.ones(1, np.float32)], [total, total], 2)
    assert total[0] == 15.5 and not recwarn


def test_only_a_kernel_with_a_struct_is_built_twice(monkeypatch, tmp_path):
    from cudrv._compile import nvrtc

    builds, translate = [], nvrtc.translate
    monkeypatch.setattr(nvrtc, "translate", lambda *args: builds.append(args) or translate(*args))
    source = f"// {tmp_path}\n#include <cudrv.h>\nstruct S {{ int a; }};\n__global__ void k(%s) {{}}"
    for parameters, count in [("cudrv::view<float4, 2> v, float** p", 1), ("S s", 2)]:
        request = cudrv.kernel(source % parameters)._code.program.request
        builds.clear()
        cudrv._compile.cuda.CudaTarget("sm_80").build(request)
        assert sum(str(arch) == "sm_80" for _, _, arch in builds) == count


@pytest.mark.parametrize("count", [3, 40])
def test_a_list_mixes_host_and_device_arrays(count):
    def arrays(values):
        made = [np.full(2, value, np.float32) for value in values]
        return [cudrv.asarray(each) if index % 2 else each for index, each in enumerate(made)]

    sources, targets = arrays(range(count)), arrays([0] * count)[::-1]
    assert is_repeated(lambda: m["gather"][1, 1](sources, targets, count)) == (count == 3)
    others = arrays([0] * count)[::-1]
    m["gather"].configure(1, 1, stream=cudrv.Stream())(tuple(targets), others, count)
    m["gather"][1, 1](sources, others, count)
    assert [np.asarray(each).tolist() for each in others] == [[5 * index, 0] for index in range(count)]


def test_each_array_of_a_list_is_checked_and_only_written_ones_come_back():
    source, target = np.ones(4, np.float32), np.zeros(2, np.float32)
    source.flags.writeable = False
    before = cudrv.stats().bytes_downloaded
    m["gather"][1, 1]([source, source], [target, target], 2)
    assert target[0] == 2 and cudrv.stats().bytes_downloaded == before + 8
    with pytest.raises(TypeError, match="item 1: it takes float32, but the array is float64"):
        m["gather"][1, 1]([source, np.ones(1)], [target], 1)
    with pytest.raises(ValueError, match="item 0: it is written, but the array is read-only"):
        m["gather"][1, 1]([source], [source], 1)
    m["gather"][1, 1]([], cudrv.readonly([source]), 0)


@pytest.mark.parametrize("make", [np.asarray, cudrv.asarray])
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("pixel", [(4, 4, 4), (48,), (4, 16), (4, 2, 2)], [(4, 4, 3), (16, 2)]),
        ("row", [(3, 4), (12,), (2, 2, 4)], [(4, 3), (2, 8), (3, 2, 2)]),
        ("block", [(4, 2, 3), (4, 6), (6,)], [(4, 3, 2), (4, 3, 3)]),
    ],
)
def test_the_last_axes_must_fit_a_vector_or_a_row(name, good, bad, make):
    dtype, out = m[name].signature[0].dtype, np.zeros(1, m[name].signature[1].dtype)
    for shape in good:
        a = make(np.arange(np.prod(shape)).astype(dtype).reshape(shape))
        assert is_repeated(lambda: m[name][1, 1](a, out))  # noqa: B023
        assert out[0] == (3 if name == "block" else 4)
    for shape in bad:
        with pytest.raises(ValueError, match=rf"its shape is \({shape[0]}, {shape[1]}"):
            m[name][1, 1](make(np.zeros(shape, dtype)), out)


def test_vectors_that_are_named_after_lanes_may_not_change_places():
    k = cudrv.kernel("struct P { float2 xy, zw; }; __global__ void k(const P* p, float* out) { *out = p->zw.x; }")
    out = np.zeros(1, np.float32)
    k[1, 1](np.array([([1, 2], [3, 4])], [("xy", "f4", 2), ("zw", "f4", 2)]), out)
    assert out[0] == 3
    with pytest.raises(TypeError, match="its field `zw` is at offset 8, but got `zw` at offset 0"):
        k[1, 1](np.zeros(1, [("zw", "f4", 2), ("xy", "f4", 2)]), out)


def test_eight_bit_floats_keep_their_formats_apart():
    k = cudrv.kernel(
        "#include <cuda_fp8.h>\n__global__ void k(const __nv_fp8_e4m3* x, __nv_fp8_e5m2 by, unsigned char* out) "
        "{ out[0] = x[1].__x, out[1] = by.__x; }"
    )
    x, out = np.array([0, 1.5], ml_dtypes.float8_e4m3fn), np.zeros(2, np.uint8)
    assert [each.dtype for each in k.signature[:2]] == [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    for each in (x, x.view(np.uint8), cudrv.asarray(x)):
        k[1, 1](each, 3, out)
        assert out.tolist() == [0x3C, 0x42]
    with pytest.raises(TypeError, match="takes float8_e4m3fn, but the array is float8_e5m2"):
        k[1, 1](x.astype(ml_dtypes.float8_e5m2), 3, out)
    with pytest.raises(OverflowError):
        k[1, 1](x, 1e6, out)
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([0, 2.0], device="cuda" if "sim" not in cudrv.device().name.lower() else "cpu")
    k[1, 1](tensor.to(torch.float8_e4m3fn), 3, out)
    assert out[0] == 0x40
    with pytest.raises(TypeError, match="the array is float8_e5m2"):
        k[1, 1](tensor.to(torch.float8_e5m2), 3, out)
