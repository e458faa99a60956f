"""The reader of PTX: on what the compilers emit, on generated programs, and on damaged text."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudrv._compile import pipeline, ptx, symbols
from cudrv._compile.arch import Arch
from cudrv._compile.inputs import from_source
from cudrv._compile.ptx import Address, Float, Group, Integer, Negated, Pair, Register, Sink, Special, Symbol, Vector

SAMPLE = r"""
.version 8.0 // a comment with a { and a "
.target sm_90, debug
.address_size 64
.extern .func (.param .b32 r) vprintf(.param .b64 a, .param .b64 b);
.global .align 4 .b8 table[8] = {1, 0, 255};
.visible .const .f32 half[] = {0f3F000000, -0.5};
.global .attribute(.managed) .u64 links[2] = {generic(table)+4, k};
.global .u8 packed[3] = {7, 0xFF(table), 0xFF00(table+1)};
.extern .shared .align 16 .b8 dynamic[];
.visible .entry k(.param .u64 .ptr.global.align 64 p, .param .align 8 .b8 s[24]) .maxntid 64, 2, 1 .pragma "x";
{
    .reg .pred %p<2>; .reg .b32 %r<11>; .reg .v2 .f32 v;
    .shared .align 4 .b8 tile[2][8];
    .loc 1 10 3
    @!%p1 bra END; /* a comment
    of two lines */
    .loc 2 5 1, function_name $L__info_string0 + 2, inlined_at 1 10 3
    { .reg .b64 %r1; END: ld.shared::cta.v2.f32 {v.x, _}, [%r1+-4*2]; bra END; }
    .loc 2 0 1
    shfl.sync.up.b32 %r1|%p0, %tid.x, 0x1FU, -WARP_SZ, ~010;
    shape: .callprototype ()_ (.param .b32 _);
    call (p), %r10, (s, tile), shape;
    tex.2d.v4.f32.f32 v, [%r0, {0d3FF0000000000000, 1.5e0}];
END:
    ret;
}
.file 1 "caf\303\251 \"a\".cu", 0, 0
.file 2 "//inner.h"
.section .debug_str { $L__info_string0: .b8 1,2 }
"""


def read_all(text):
    module = ptx.read(text)
    initializers = [variable.initializer for variable in module.variables.values()]
    return module, initializers, [function.body for function in module.functions.values()]


def instructions(function):
    return [each for each in function.body.statements if isinstance(each, ptx.Instruction)]


def test_declarations():
    module = ptx.read(SAMPLE + "\0")
    assert (module.version, module.target, list(module.kernels)) == ("8.0", ("sm_90", "debug"), ["k"])
    assert {name: (v.space, v.size, v.alignment, *v.initializer) for name, v in module.variables.items()} == {
        "table": ("global", 8, 4, b"\1\0\xff", ()),
        "half": ("const", 8, 4, b"\0\0\0\x3f\0\0\0\xbf", ()),
        "links": ("global", 16, 8, bytes(16), ((0, 8, "table", 4, 0), (8, 8, "k", 0, 0))),
        "packed": ("global", 3, 1, b"\7\0\0", ((1, 1, "table", 0, 0), (2, 1, "table", 1, 1))),
        "dynamic": ("shared", 0, 16, b"", ()),
    }
    kernel = module.functions["k"]
    assert [(each.size, each.alignment) for each in kernel.parameters] == [(8, 8), (24, 8)]
    assert (kernel.directives["maxntid"], kernel.body.variables[Symbol("tile", 1)].size) == ((64, 2, 1), 16)
    assert (module.functions["vprintf"].body_span, module.mentions["table"], module.mentions["half"]) == (None, 4, 1)


def test_names_are_resolved_by_scope():
    branch, load, inner_branch, shuffle, call, texture, _ = instructions(ptx.read(SAMPLE).functions["k"])
    assert (branch.guard, branch.operands) == (Negated(Register("%p1", 1, "pred")), (Symbol("END", 1),))
    assert inner_branch.operands == (Symbol("END", 2),)
    assert (load.opcode, load.modifiers) == ("ld", ("shared::cta", "v2", "f32"))
    assert load.operands == (Vector((Register("v.x", 1, "f32"), Sink())), Address(Register("%r1", 2, "b64"), -8))
    pair = Pair((Register("%r1", 1, "b32"), Register("%p0", 1, "pred")))
    assert shuffle.operands == (pair, Special("%tid.x"), Integer(31), Integer(-32), Integer(-9))
    arguments = Group((Symbol("s", 1), Symbol("tile", 1)))
    assert call.operands == (Group((Symbol("p", 1),)), Register("%r10", 1, "b32"), arguments, Symbol("shape", 1))
    coordinates = Vector((Float(0x3FF << 52, 64), Float(0x3FF8 << 48, 64)))
    assert texture.operands == (Register("v", 1, "f32", 2), Address(Register("%r0", 1, "b32"), 0, (coordinates,)))


def test_source_lines():
    lines = [list(map(str, each.source.chain())) for each in instructions(ptx.read(SAMPLE).functions["k"])]
    assert lines == [['café "a".cu:10'], *[["//inner.h:5", 'café "a".cu:10']] * 6]


def test_rewriting():
    module = ptx.read(SAMPLE)
    first, *_, last = instructions(module.functions["k"])
    before = ptx.Span(last.span.start, last.span.start)
    text = module.rewritten([(last.span, "exit;"), (before, "trap; "), (first.span, "")])
    assert text == SAMPLE.replace("@!%p1 bra END;", "").replace("ret;", "trap; exit;")
    with pytest.raises(ValueError, match="overlap"):
        module.rewritten([(first.span, ""), (module.functions["k"].span, "")])


@pytest.mark.parametrize(("arch", "option"), [(90, "-lineinfo"), (90, "-G"), (120, "-lineinfo")])
def test_what_the_compilers_emit(compiler, arch, option):
    source = """struct Base { __device__ virtual int f(int x) { return x; } };
    __device__ Base* made; __device__ const char* words[] = {"a;b", "c}"};
    __device__ int inner(int x) { return __shfl_sync(~0u, x, 1); }
    __global__ void k(int* x, cudaTextureObject_t t) {
        *x = inner(*x) + made->f(tex2D<int>(t, 1, 2)) + *words[*x]; made = new Base; }"""
    request = from_source(source, ["k"], options=[option], compiler=compiler).request
    module = read_all(pipeline.build(request, Arch(arch, virtual=True), None)[1].text)[0]
    found = [each for function in module.functions.values() for each in instructions(function)]
    assert {"call", "shfl", "tex"} <= {each.opcode for each in found}
    assert all(
        module.text[slice(*each.span)].endswith(";") and each.name in module.text[slice(*each.span)] for each in found
    )
    assert any(
        line.line == 3 and line.file.endswith("<kernel>")
        for each in found
        if each.source
        for line in each.source.chain()
    )


def _show(operand):
    match operand:
        case Register(name) | Special(name) | Symbol(name):
            return [name]
        case Integer(value):
            return [hex(value) if value % 2 else str(value)]
        case Float(bits, width):
            return [f"0f{bits:08x}" if width == 32 else f"0D{bits:016X}"]
        case Address(base, offset):
            return ["[", base.name, "+", str(offset), "]"]
        case Vector(items):
            return ["{", *_listed(items), "}"]
        case Pair((first, second)):
            return [first.name, "|", second.name]
        case Negated(register):
            return ["!", register.name]
    return ["_"]


def _listed(operands):
    return [token for operand in operands for token in [",", *_show(operand)]][1:]


REGISTERS = st.integers(0, 99).map(lambda number: Register(f"%r{number}", 1, "b32"))
SCALARS = st.one_of(
    REGISTERS,
    st.sampled_from([Special("%ctaid.y"), Special("%r100"), Symbol("$str$1"), Symbol("_Z1fv"), Sink()]),
    st.builds(Integer, st.integers(-(2**63), 2**64 - 1)),
    st.builds(Float, st.integers(0, 2**32 - 1), st.sampled_from([32, 64])),
    st.builds(Negated, REGISTERS),
)
OPERANDS = st.one_of(
    SCALARS,
    st.builds(Address, REGISTERS, st.integers(-(2**31), 2**31)),
    st.builds(Vector, st.lists(SCALARS, min_size=1, max_size=4).map(tuple)),
    st.builds(Pair, st.tuples(REGISTERS, REGISTERS)),
)
INSTRUCTIONS = st.tuples(
    st.none() | REGISTERS | st.builds(Negated, REGISTERS),
    st.from_regex(r"[a-z]{2,3}(\.[a-z0-9]{1,3}(::[a-z]{1,3})?){0,3}", fullmatch=True),
    st.lists(OPERANDS, max_size=4).map(tuple),
)


@settings(deadline=None, max_examples=60)
@given(st.lists(INSTRUCTIONS, max_size=5), st.randoms(use_true_random=True))
def test_what_is_written_is_read_back_however_it_is_spaced(written, random):
    def spaced(tokens):
        return "".join(random.choice([" ", "\n\t", "/* ;} */", " // {\n"]) + token for token in tokens)

    texts = [
        spaced([*(["@", *_show(guard)] if guard else []), name, *_listed(operands), ";"])
        for guard, name, operands in written
    ]
    module = ptx.read(f".entry k() {{ .reg .b32 %r<100>; {''.join(texts)} }}")
    found = instructions(module.functions["k"])
    assert [(each.guard, each.name, each.operands) for each in found] == written
    assert all(text.endswith(module.text[slice(*each.span)]) for text, each in zip(texts, found, strict=True))
    assert instructions(ptx.read(module.rewritten((each.span, "") for each in found)).functions["k"]) == []


PIECES = st.sampled_from([*'{}[]()<>,;:.@!|+-*/%"\\=_0\n\0é٣', "/*", "0x", "0f", "1e999", ".reg", ".loc", "9" * 50, ""])


@settings(deadline=None, max_examples=600)
@given(st.lists(st.tuples(st.integers(0, len(SAMPLE)), st.integers(0, 12), PIECES), min_size=1, max_size=3))
def test_damaged_text_is_read_or_gets_an_error_with_its_line(edits):
    text = SAMPLE
    for start, length, piece in edits:
        text = text[:start] + piece + text[start + length :]
    try:
        module = read_all(text)[0]
    except ptx.PtxError as error:
        line = int(str(error).removeprefix("The PTX cannot be read at its line ").partition(":")[0])
        assert 1 <= line <= text.count("\n") + 1
    else:
        assert module.rewritten([]) == text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (".entry k() {\n add.s32 a b; }", r"line 2: expected ',' or ';', but found 'b'.\n    add.s32 a b;"),
        (".entry k() { @p ret; }", "p is not a declared register"),
        (".entry k() { ret;", "'{' is never closed"),
        ("\n\n/* open", r"line 3: this /\* is never closed"),
        (".global .b8 a[1] = {1, 2};", "more initial values than elements"),
        (".global .b7 a;", "expected a type, but found '.b7'"),
        (".global .b8 a[1 / 0];", "divided by zero"),
        ("__global__ void k() {}", "expected a declaration, but found '__global__'"),
        (f".entry k() {{ mov a, {'(' * 5000}; }}", "nested too deeply"),
        (f".entry k() {{ mov a, {'[' * 5000}; }}", "nested too deeply"),
        (f".entry k() {'{' * 5000}{'}' * 5000}", "nested too deeply"),
    ],
    ids=range(11),
)
def test_errors_name_their_cause(text, words):
    with pytest.raises(ptx.PtxError, match=words):
        read_all(text)


@pytest.mark.parametrize(
    "grow",
    [
        lambda n: "".join(f".global .b8 v{i}; .entry k{i}() {{ ld.u8 _, [v{i}]; }}" for i in range(n)),
        lambda n: ".entry k() {" + "".join(f"{{ .reg .b32 r<9>; L: mov.b32 r1, {i}; bra L; }}" for i in range(n)) + "}",
        lambda n: ".entry k() {" + "".join(f".loc 1 {i + 1} 1, inlined_at 1 {i} 1 ret;" for i in range(n)) + "}",
        lambda n: f".global .u32 a[] = {{{'1 + 1, ' * n} 1}};",
    ],
    ids=["functions", "scopes", "inlining", "values"],
)
def test_the_work_is_linear_in_the_text(grow):
    def calls(text):
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            read_all(text)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(grow(400)) < 4.2 * calls(grow(100))


@pytest.mark.parametrize(
    ("symbol", "scopes", "variable", "instance"),
    [
        ("plain", ["plain"], "plain", None),
        ("_ZN2ns5tableE", ["ns", "table"], "ns::table", None),
        ("_ZN12_GLOBAL__N_11nE", ["n"], "n", None),
        ("_ZN14_INTERNAL_a_cu2ns1xE", ["ns", "x"], "ns::x", None),
        ("_Z2vtIjLj4ELln2ELb1ELc97EE", ["vt"], None, "vt<unsigned int, 4, -2, true, 97>"),
        ("_Z2vtIN2ns3V2uEE", ["vt"], None, "vt<ns::V2u>"),
        ("_ZN2ns1kIPFviEEEvT_", ["ns", "k"], None, None),
        ("_ZZ1kPiE5count", [], None, None),
        ("_ZTV4Base", [], None, None),
        ("_Z", [], None, None),
    ],
)
def test_the_names_behind_symbols(symbol, scopes, variable, instance):
    assert (symbols.scopes(symbol), symbols.variable_name(symbol), symbols.instance_name(symbol)) == (
        scopes,
        variable,
        instance,
    )
