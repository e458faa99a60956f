"""The forms of each instruction, as inline PTX. instruction_runner.py explains the placeholders."""

import re
from itertools import product

from instruction_runner import bits_of

INTEGERS = ("u16", "s16", "u32", "s32", "u64", "s64")
WORDS = INTEGERS[2:]
BITS = ("b16", "b32", "b64")
HALVES = ("f16", "f16x2", "bf16", "bf16x2")
MODES = (".rn", ".rz", ".rm", ".rp")
FTZ = ("", ".ftz")


def simple(name, result, *sources):
    return name, f"{name} <={result}>, {', '.join(f'<{source}>' for source in sources)};"


def uniform(name, kind, count):
    return simple(f"{name}.{kind}", kind, *[kind] * count)


def integer_arithmetic():
    for kind in INTEGERS:
        for name in ("add", "sub", "min", "max", "div", "rem", "mul.lo", "mul.hi"):
            yield uniform(name, kind, 2)
        for name in ("mad.lo", "mad.hi", "sad"):
            yield uniform(name, kind, 3)
        if bits_of(kind) < 64:
            wide = f"{kind[0]}{2 * bits_of(kind)}"
            yield simple(f"mul.wide.{kind}", wide, kind, kind)
            yield simple(f"mad.wide.{kind}", wide, kind, kind, wide)
        if kind[0] == "s":
            yield from (uniform(name, kind, 1) for name in ("abs", "neg"))
    for kind, part in product(("u32", "s32"), ("lo", "hi")):
        yield uniform(f"mul24.{part}", kind, 2)
        yield uniform(f"mad24.{part}", kind, 3)
    yield from (uniform(name, "s32", 2) for name in ("add.sat", "sub.sat", "min.relu", "max.relu"))
    yield from (uniform(name, "s32", 3) for name in ("mad.hi.sat", "mad24.hi.sat"))
    yield from (uniform(name, kind, 2) for name, kind in product(("add", "min", "max"), ("u16x2", "s16x2")))
    yield from (uniform(name, "s16x2", 2) for name in ("min.relu", "max.relu"))
    for name, a, b in product(("dp4a", "dp2a.lo", "dp2a.hi"), ("u32", "s32"), ("u32", "s32")):
        yield simple(f"{name}.{a}.{b}", "u32", a, b, "u32")
    for kind in WORDS:
        for chain in (
            ("add.cc", "addc.cc", "addc"),
            ("sub.cc", "subc.cc", "subc"),
            ("mad.lo.cc", "madc.hi.cc", "madc.lo"),
            ("mad.hi.cc", "madc.lo.cc", "addc"),
            ("add.cc", "subc.cc", "addc"),
        ):
            steps = [uniform(name, kind, 2 + name.startswith("mad")) for name in chain]
            yield " ".join(name for name, _ in steps), " ".join(text for _, text in steps)


def bit_operations():
    for kind in BITS:
        yield from (uniform(name, kind, 2) for name in ("and", "or", "xor"))
        yield from (uniform(name, kind, 1) for name in ("not", "cnot"))
        yield simple(f"shl.{kind}", kind, kind, "count")
        for count in (0, 5, 32, 70):
            yield f"shl.{kind} by {count}", f"shl.{kind} <={kind}>, <{kind}>, {count};"
    for kind in (*INTEGERS, *BITS):
        yield simple(f"shr.{kind}", kind, kind, "count")
        yield f"shr.{kind} by 5", f"shr.{kind} <={kind}>, <{kind}>, 5;"
    yield from (uniform(name, "pred", 2) for name in ("and", "or", "xor"))
    yield from (uniform(name, "pred", 1) for name in ("not", "mov"))
    for kind in BITS[1:]:
        yield from (simple(f"{name}.{kind}", "u32", kind) for name in ("popc", "clz"))
        yield uniform("brev", kind, 1)
        yield simple(f"bfi.{kind}", kind, kind, kind, "count", "count")
    for kind in WORDS:
        yield from (simple(f"{name}.{kind}", "u32", kind) for name in ("bfind", "bfind.shiftamt"))
        yield simple(f"bfe.{kind}", kind, kind, "count", "count")
    for mode in ("clamp", "wrap"):
        yield from (simple(f"shf.{side}.{mode}.b32", "b32", "b32", "b32", "count") for side in "lr")
        yield from (simple(f"szext.{mode}.{kind}", kind, kind, "count") for kind in ("u32", "s32"))
        yield simple(f"bmsk.{mode}.b32", "b32", "count", "count")
    for mode in ("", ".f4e", ".b4e", ".rc8", ".ecl", ".ecr", ".rc16"):
        yield simple(f"prmt.b32{mode}", "b32", "b32", "b32", "b32")
    for table in (0x1A, 0x80, 0x96, 0xE8):
        yield f"lop3 {table:#x}", f"lop3.b32 <=b32>, <b32>, <b32>, <b32>, {table:#x};"
    yield (
        "fns",
        ".reg .b32 a, b; and.b32 a, <count>, 31; sub.s32 b, <count>, 20; rem.s32 b, b, 9; fns.b32 <=b32>, <b32>, a, b;",
    )
    for name in ("vadd2.u32.s32.u32.sat", "vsub4.s32.u32.s32.sat", "vabsdiff.u32.s32.u32.add", "vmin.s32.u32.s32.add"):
        yield simple(name, "b32", "b32", "b32", "b32")
    yield "vector registers", ".reg .v2 .b32 v; mov.v2.b32 v, {<b32>, <b32>}; sub.u32 <=b32>, v.y, v.x;"
    for lanes, kind in product(("", "2", "4"), ("u32", "s32")):
        for name in ("vadd", "vsub", "vabsdiff", "vmin", "vmax", *["vavrg"] * bool(lanes)):
            for ending in ("", ".sat", ".add"):
                count = 3 if lanes or ending == ".add" else 2
                if (name + lanes, kind, ending) != ("vadd", "u32", ".sat"):
                    yield simple(f"{name}{lanes}.{kind}.{kind}.{kind}{ending}", kind, *[kind] * count)
        yield simple(f"vset{lanes}.{kind}.{kind}.lt", kind, *[kind] * (3 if lanes else 2))
        yield simple(f"vset{lanes}.{kind}.u32.ge.add", kind, kind, kind, kind)
    yield (
        "pack",
        "mov.b32 <=b32>, {<b16>, <b16>}; mov.b64 <=f64>, {<b32>, <f32>}; mov.b64 <=b64>, {<b16>, <b16>, <b16>, <b16>};",
    )
    yield "unpack", "mov.b32 {<=b16>, <=b16>}, <f32>; mov.b64 {_, <=f32>}, <f64>;"
    yield "b128", ".reg .b128 w; mov.b128 w, {<b64>, <b64>}; mov.b128 {<=b64>, <=b64>}, w;"
    yield "constants", "add.s32 <=s32>, <s32>, (3 << 4) - 010 * ~0b11 + WARP_SZ; add.rn.f32 <=f32>, <f32>, -1.1e-1;"


def float_arithmetic():
    for name, count in (
        ("add", 2),
        ("sub", 2),
        ("mul", 2),
        ("fma", 3),
        ("mad", 3),
        ("div", 2),
        ("rcp", 1),
        ("sqrt", 1),
    ):
        for mode in MODES:
            yield uniform(name + mode, "f64", count)
            yield from (uniform(name + mode + ftz, "f32", count) for ftz in FTZ)
        if name in ("add", "sub", "mul", "fma"):
            yield uniform(f"{name}.rn.sat", "f32", count)
            yield from (uniform(f"{name}.rn", kind, count) for kind in HALVES)
            yield from (uniform(f"{name}.rn{extra}", kind, count) for extra in (".ftz", ".sat") for kind in HALVES[:2])
    for (name, rest), mode in product((("mul", ""), ("fma", ", 0f00000000"), ("div", "")), MODES):
        near = ".reg .b32 a, b; and.b32 a, <b32>, 3; add.u32 a, a, 0x800000;"
        near += " and.b32 b, <b32>, 7; add.u32 b, b, 0x3f7ffffc;"
        yield f"{name}{mode}.ftz.f32 near the least normal", f"{near} {name}{mode}.ftz.f32 <=f32>, a, b{rest};"
    yield uniform("fma.rn.ftz.relu", "f16x2", 3)
    yield uniform("fma.rm.ftz.sat", "f32", 3)
    yield from (uniform("fma.rn.relu", kind, 3) for kind in HALVES)
    for name, count in (("abs", 1), ("neg", 1), ("min", 2), ("max", 2)):
        yield from (uniform(name, kind, count) for kind in ("f32", "f64", *HALVES))
        yield from (uniform(f"{name}.ftz", kind, count) for kind in ("f32", "f16", "f16x2"))
    for name, extra, kind in product(("min", "max"), (".NaN", ".xorsign.abs", ".NaN.xorsign.abs"), ("f32", *HALVES)):
        yield uniform(name + extra, kind, 2)
    for kind in ("f32", "f64"):
        yield uniform("copysign", kind, 2)
        for test in ("finite", "infinite", "number", "notanumber", "normal", "subnormal"):
            yield simple(f"testp.{test}.{kind}", "pred", kind)


def fused_arithmetic():
    """The assembler fuses some of these, though they are written apart."""
    forms = {
        "ab - c": "mul t, <>, <>; sub <=>, t, <>;",
        "c - ab": "mul t, <>, <>; sub <=>, <>, t;",
        "ab - cd": "mul t, <>, <>; mul u, <>, <>; sub <=>, t, u;",
        "-ab + c": "mul t, <>, <>; neg u, t; add <=>, u, <>;",
        "two sums": "mul t, <>, <>; sub <=>, t, <>; add <=>, <>, t;",
        "a product that is kept": "mul t, <>, <>; sub <=>, t, <>; mul.rn <=>, t, <>;",
        "the product with fewer uses": "mul t, <>, <>; mul u, <>, <>; sub <=>, t, u; add <=>, t, <>;",
        "a changed factor": "add.rn u, <>, <>; mul t, u, <>; add.rn u, u, u; add <=>, t, u;",
        "a rounded product": "mul.rn t, <>, <>; add <=>, t, <>;",
        "a rounded sum": "mul t, <>, <>; add.rn <=>, t, <>;",
    }
    for (name, form), kind in product(forms.items(), ("f32", "f64", "f16", "f16x2", "bf16x2")):
        text = re.sub(r"(mul|add|sub|neg)(\.rn)?", rf"\g<0>.{kind}", form).replace(">", f"{kind}>")
        yield f"{name} in {kind}", f".reg .b{bits_of(kind)} t, u; {text}"


def comparisons():
    ordered = ("eq", "ne", "lt", "le", "gt", "ge")
    for kind, test in product(INTEGERS, ordered):
        yield simple(f"setp.{test}.{kind}", "pred", kind, kind)
    yield from (simple(f"setp.{test}.u32", "pred", "u32", "u32") for test in ("lo", "ls", "hi", "hs"))
    for test in (*ordered, *(f"{test}u" for test in ordered), "num", "nan"):
        for kind in ("f32", "f64", "f16", "bf16"):
            yield simple(f"setp.{test}.{kind}", "pred", kind, kind)
        yield simple(f"setp.{test}.ftz.f32", "pred", "f32", "f32")
    for logic, kind in product(("and", "or", "xor"), ("s32", "f32", "f16x2", "bf16x2")):
        yield f"setp.lt.{logic}.{kind}", f"setp.lt.{logic}.{kind} <=pred>|<=pred>, <{kind}>, <{kind}>, !<pred>;"
    for target, source in (
        *product(("u32", "s32", "f32"), ("s16", "u64", "f32", "f64")),
        *product(("f16", "u16", "u32"), ("f16",)),
        *product(("bf16", "s16"), ("bf16",)),
        *(("f16", "f32"), ("bf16", "s32"), ("f16x2", "f16x2"), ("u32", "f16x2"), ("bf16x2", "bf16x2")),
    ):
        yield simple(f"set.le.{target}.{source}", target, source, source)
    yield simple("set.gtu.or.ftz.f32.f32", "f32", "f32", "f32", "pred")
    for kind in ("b16", "s32", "u64", "f32", "f64"):
        yield simple(f"selp.{kind}", kind, kind, kind, "pred")
        yield from (
            simple(f"slct{ftz}.{kind}.{test}", kind, kind, kind, test)
            for ftz, test in (("", "s32"), ("", "f32"), (".ftz", "f32"))
        )


def integer_conversions():
    integers = ("u8", "s8", *INTEGERS)
    for target, source in product(integers, integers):
        yield simple(f"cvt.{target}.{source}", target, source)
        widens = bits_of(target) > bits_of(source) and (target[0], source[0]) != ("u", "s")
        if target != source and not widens:
            yield simple(f"cvt.sat.{target}.{source}", target, source)
    for target, source, mode in product(("f16", "bf16", "f32", "f64"), INTEGERS, MODES):
        yield simple(f"cvt{mode}.{target}.{source}", target, source)
    yield from (
        simple(f"cvt.rn.{target}.{source}", target, source) for target in ("f16", "f32") for source in ("u8", "s8")
    )
    yield simple("cvt.rn.sat.f32.s32", "f32", "s32")
    yield from (simple(f"cvt.pack.sat.{kind}.s32", "b32", "s32", "s32") for kind in ("u16", "s16"))
    for kind in ("u8", "s8", "u4", "s4", "u2", "s2"):
        yield simple(f"cvt.pack.sat.{kind}.s32.b32", "b32", "s32", "s32", "b32")


def float_conversions():
    floats = ("f16", "bf16", "f32", "f64")
    for source, mode in product(floats, MODES):
        yield from (simple(f"cvt{mode}i.{target}.{source}", target, source) for target in (*INTEGERS, source))
    yield from (
        simple(f"cvt.rzi.{target}.{source}", target, source)
        for target in ("u8", "s8")
        for source in ("f16", "f32", "f64")
    )
    yield from (simple(f"cvt{mode}i.ftz.{target}.f32", target, "f32") for mode in MODES for target in ("s32", "f32"))
    for target, source in product(floats, floats):
        if bits_of(target) > bits_of(source):
            yield simple(f"cvt.{target}.{source}", target, source)
        elif target != source:
            yield from (simple(f"cvt{mode}.{target}.{source}", target, source) for mode in MODES)
    for name in (
        "ftz.f32.f32",
        "sat.f32.f32",
        "sat.f64.f64",
        "sat.f16.f16",
        "ftz.f64.f32",
        "rn.ftz.f32.f64",
        "rn.sat.f16.f32",
        "rp.ftz.f16.f32",
        "rp.ftz.bf16.f32",
        "ftz.f32.bf16",
        "ftz.f32.f16",
        "rz.sat.f32.f64",
        "sat.f32.f16",
        "rni.sat.f32.f32",
    ):
        yield simple(f"cvt.{name}", *name.split(".")[-2:])
    for mode, extra, kind in product((".rn", ".rz"), ("", ".relu", ".satfinite", ".relu.satfinite"), HALVES):
        if extra or kind.endswith("x2"):
            yield simple(f"cvt{mode}{extra}.{kind}.f32", kind, *["f32"] * (1 + kind.endswith("x2")))
    for mode in (".rna", ".rna.satfinite", ".rn", ".rz", ".rn.relu"):
        yield simple(f"cvt{mode}.tf32.f32", "b32", "f32")
    for kind, relu in product(("e4m3x2", "e5m2x2"), ("", ".relu")):
        yield simple(f"cvt.rn.satfinite{relu}.{kind}.f32", "b16", "f32", "f32")
        yield simple(f"cvt.rn.satfinite{relu}.{kind}.f16x2", "b16", "f16x2")
        yield simple(f"cvt.rn{relu}.f16x2.{kind}", "b32", "b16")


def _vector(placeholder, count):
    return "{" + ", ".join([placeholder] * count) + "}"


def memory_accesses():
    spaces = {".global": "global", ".shared": "shared", ".local": "local", "": "generic"}
    for space, at in spaces.items():
        fill = f"st{space}.v2.b64 [<{at}>], {{<b64>, <b64>}};"
        for kind, register in (
            ("u8", "b32"),
            ("s8", "b16"),
            ("s8", "b64"),
            ("s16", "b32"),
            ("u16", "b64"),
            ("s32", "b64"),
            ("f64", "f64"),
        ):
            yield f"ld{space}.{kind} to {register}", f"{fill} ld{space}.{kind} <={register}>, [<{at}>+8];"
        yield f"ld{space}.v4.s8", f"{fill} ld{space}.v4.s8 {_vector('<=b16>', 4)}, [<{at}>+4];"
        yield f"ld{space}.v4.f32", f"{fill} ld{space}.v4.f32 {_vector('<=f32>', 4)}, [<{at}>];"
        yield f"st{space}.u8", f"{fill} st{space}.u8 [<{at}>+3], <b32>; ld{space}.b64 <=b64>, [<{at}>];"
        yield (
            f"cvta of {at}",
            f".reg .b64 a; {fill} "
            + (
                "cvta.to.shared.u64 a, <generic>; ld.shared.b64 <=b64>, [a];"
                if not space
                else f"cvt.u64.u{32 if at == 'shared' else 64} a, <{at}>; cvta{space}.u64 a, a; ld.b64 <=b64>, [a];"
                " isspacep.global <=pred>, a; isspacep.shared <=pred>, a;"
                " isspacep.local <=pred>, a; isspacep.const <=pred>, a;"
            ),
        )
    for store, load in (
        *((".volatile", ".volatile"), (".relaxed.gpu", ".relaxed.sys"), (".release.cta", ".acquire.gpu")),
        *((".wb", ".ca"), (".cg", ".cg"), (".cs", ".cs"), (".wt", ".cv"), (".weak", ".L1::evict_last")),
    ):
        yield f"st{store} ld{load}", f"st{store}.global.b32 [<global>], <b32>; ld{load}.global.b32 <=b32>, [<global>];"
    yield (
        "cache hints",
        (
            ".reg .b64 h; createpolicy.fractional.L2::evict_last.b64 h, 1.0; prefetch.global.L2 [<global>];"
            " prefetchu.L1 [<generic>]; st.global.L2::cache_hint.b32 [<global>], <b32>, h;"
            " membar.gl; fence.acq_rel.cta;"
            " ld.global.L2::cache_hint.L2::128B.b32 <=b32>, [<global>], h;"
        ),
    )
    yield (
        "applypriority",
        ".reg .b64 a; and.b64 a, <global>, -128; applypriority.global.L2::evict_normal [a], 128;"
        " mov.b32 <=b32>, <b32>;",
    )
    updates = [
        *product(("and", "or", "xor", "exch"), ("b32", "b64")),
        *product(("min", "max"), WORDS),
        *product(("add",), ("u32", "s32", "u64", "f32", "f64")),
        *product(("add.noftz",), HALVES),
        *(("inc", "u32"), ("dec", "u32"), ("cas", "b16"), ("cas", "b32"), ("cas", "b64")),
    ]
    for (space, at), (name, kind) in product(((".global", "global"), (".shared", "shared"), ("", "generic")), updates):
        word, values = f"b{bits_of(kind)}", f"<{kind}>, <{kind}>" if name == "cas" else f"<{kind}>"
        around = f"st{space}.{word} [<{at}>], <{kind}>; {{}} ld.volatile{space}.{word} <={kind}>, [<{at}>];"
        yield f"atom{space}.{name}.{kind}", around.format(f"atom{space}.{name}.{kind} <={kind}>, [<{at}>], {values};")
        if name.startswith("add") and space:
            yield f"red{space}.{name}.{kind}", around.format(f"red{space}.{name}.{kind} [<{at}>], {values};")
    for name, kind in (("add", "f32"), ("add.noftz", "f16x2"), ("min.noftz", "f16x2"), ("max.noftz", "bf16x2")):
        ins, outs = _vector(f"<{kind}>", 2), _vector(f"<={kind}>", 2)
        yield (
            f"atom.v2.{name}.{kind}",
            (
                f"st.global.v2.b32 [<global>], {ins}; atom.global.v2.{kind}.{name} {outs}, [<global>], {ins};"
                f" ld.volatile.global.v2.b32 {outs}, [<global>];"
            ),
        )
    for name, values in (("exch", "b"), ("cas", "a, b"), ("cas", "b, b")):
        yield (
            f"atom.{name}.b128 {values}",
            (
                ".reg .b128 a, b, c; mov.b128 a, {<b64>, <b64>}; mov.b128 b, {<b64>, <b64>};"
                " st.global.b128 [<global>], a;"
                f" atom.global.{name}.b128 c, [<global>], {values}; mov.b128 {{<=b64>, <=b64>}}, c;"
                " ld.relaxed.gpu.global.b128 c, [<global>]; mov.b128 {<=b64>, <=b64>}, c;"
            ),
        )
    around = (
        "st.global.v2.b64 [<global>], {<b64>, <b64>}; st.shared.v2.b64 [<shared>], {1, 2}; membar.gl; COPY"
        " ld.volatile.shared.v2.b64 {<=b64>, <=b64>}, [<shared>];"
    )
    for ending in ("4", "8", "16", "16, 5", "16, 0", "8, <pred>"):
        copy = (
            f"cp.async.ca.shared.global [<shared>], [<global>], {ending}; cp.async.commit_group; cp.async.wait_group 0;"
        )
        yield f"cp.async {ending}", around.replace("COPY", copy)
    yield (
        "cp.async.bulk to global",
        "st.shared.v2.b64 [<shared>], {<b64>, <b64>}; fence.proxy.async;"
        " cp.async.bulk.global.shared::cta.bulk_group [<global>+16], [<shared>], 16; cp.async.bulk.commit_group;"
        " cp.async.bulk.wait_group 0; ld.volatile.global.v2.b64 {<=b64>, <=b64>}, [<global>+16];",
    )
    yield (
        "atom.add.f32 by a generic address of global memory",
        ".reg .b64 a; cvta.global.u64 a, <global>; st.f32 [a], <f32>; red.add.f32 [a], <f32>;"
        " ld.volatile.f32 <=f32>, [a];",
    )
    wait = "W: mbarrier.try_wait.shared.b64 p, [<shared>+16], s; @!p bra W; mbarrier.inval.shared.b64 [<shared>+16];"
    start = ".reg .b64 s; .reg .pred p; mbarrier.init.shared.b64 [<shared>+16], 1; fence.proxy.async;"
    for name, copy in {
        "cp.async.mbarrier": "cp.async.cg.shared.global [<shared>], [<global>], 16;"
        " cp.async.mbarrier.arrive.shared.b64 [<shared>+16]; mbarrier.arrive.shared.b64 s, [<shared>+16];",
        "cp.async.bulk": "mbarrier.arrive.expect_tx.shared.b64 s, [<shared>+16], 16;"
        " cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [<shared>], [<global>], 16, [<shared>+16];",
    }.items():
        yield name, around.replace("COPY", f"{start} {copy} {wait}")
    yield (
        "mbarrier",
        (
            ".reg .b64 s; mbarrier.init.shared.b64 [<shared>], 5;"
            " mbarrier.arrive.noComplete.shared.b64 s, [<shared>], 2;"
            " mbarrier.pending_count.b64 <=u32>, s; mbarrier.arrive_drop.shared.b64 _, [<shared>], 2;"
            " mbarrier.test_wait.shared.b64 <=pred>, [<shared>], s; mbarrier.arrive.shared.b64 _, [<shared>];"
            " mbarrier.test_wait.shared.b64 <=pred>, [<shared>], s; mbarrier.arrive.shared.b64 _, [<shared>], 3;"
            " mbarrier.test_wait.parity.shared.b64 <=pred>, [<shared>], 1; mbarrier.inval.shared.b64 [<shared>];"
        ),
    )


def threads_together():
    for mode in ("up", "down", "bfly", "idx"):
        yield f"shfl.{mode}", f"shfl.sync.{mode}.b32 <=b32>|<=pred>, <b32>, <count>, <b32>, -1;"
    few = ".reg .b32 v; .reg .pred p; shr.u32 v, <u32>, <count>; setp.eq.u32 p, v, 0;"
    halves = ".reg .b32 m; .reg .pred h; mov.u32 m, %laneid; setp.lt.u32 h, m, 8; selp.b32 m, 0xff, 0xffffff00, h;"
    for mode in ("all", "any", "uni"):
        yield f"vote.{mode}", f"{few} {halves} vote.sync.{mode}.pred <=pred>, p, m;"
    yield "vote.ballot", f"{halves} vote.sync.ballot.b32 <=b32>, !<pred>, m;"
    for kind in ("b32", "b64"):
        yield f"match.any.{kind}", f"match.any.sync.{kind} <=b32>, <{kind}>, -1;"
        yield f"match.all.{kind}", f".reg .b32 v; mov.b32 v, <b32>; match.all.sync.{kind} <=b32>|<=pred>, <{kind}>, -1;"
    for name, kind in (*product(("add", "min", "max"), ("u32", "s32")), *product(("and", "or", "xor"), ("b32",))):
        yield f"redux.{name}.{kind}", f"{halves} redux.sync.{name}.{kind} <={kind}>, <{kind}>, m;"
    yield "elect", "elect.sync <=u32>|<=pred>, -1;"
    yield "activemask", "bar.warp.sync -1; activemask.b32 <=b32>;"
    yield "bar.red.popc", "bar.red.popc.u32 <=u32>, 0, <pred>;"
    yield from ((f"barrier.red.{name}", f"{few} barrier.red.{name}.pred <=pred>, 1, 128, p;") for name in ("and", "or"))
    yield (
        "a barrier for each pair of warps",
        (".reg .b32 b; mov.u32 b, %tid.x; shr.u32 b, b, 6; add.u32 b, b, 2; bar.red.popc.u32 <=u32>, b, 64, !<pred>;"),
    )
    names = ("tid.x", "tid.y", "ntid.x", "ntid.z", "ctaid.x", "nctaid.x", "nctaid.y", "laneid", "dynamic_smem_size")
    for name in (*names, *(f"lanemask_{test}" for test in ("eq", "lt", "le", "gt", "ge"))):
        yield f"%{name}", f"mov.u32 <=u32>, %{name};"
    yield (
        "brx.idx",
        (
            ".reg .b32 v; rem.u32 v, <u32>, 3; T: .branchtargets A, B, C; brx.idx v, T;"
            " A: add.u32 v, v, 10; B: add.u32 v, v, 100; bra D; C: mov.u32 v, 7; D: mov.u32 <=u32>, v;"
        ),
    )
    yield (
        "scopes",
        ".reg .b32 v; mov.b32 v, <b32>; { .reg .b32 v; mov.b32 v, 1; bra L; L: }"
        " bra L; not.b32 v, v; L: mov.b32 <=b32>, v;",
    )
    yield "no effect", "nanosleep.u32 0; pmevent 1; griddepcontrol.wait; mov.b32 <=b32>, <b32>;"


# The inputs that fill a register with numbers of a matrix's type.
_PACKED = {"f16": "f16x2", "bf16": "bf16x2", "tf32": "tf32", "f32": "f32", "f64": "f64"}


def _registers(kind, elements):
    return elements * bits_of(kind) // 32 // max(bits_of(kind), 32)


def _dimensions(shape):
    return map(int, re.findall(r"\d+", shape))


def matrices():
    products = [
        *((shape, c, "f16", "") for shape in ("m16n8k8", "m16n8k16") for c in ("f16", "f32")),
        *((shape, "f32", "bf16", "") for shape in ("m16n8k8", "m16n8k16")),
        *((shape, "f32", "tf32", "") for shape in ("m16n8k4", "m16n8k8")),
        *((shape, "f64", "f64", "") for shape in ("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16")),
        ("m8n8k4", "f64", "f64", ".rz"),
        *product(("m8n8k16", "m16n8k16", "m16n8k32"), ("s32",), ("u8", "s8"), ("", ".satfinite")),
        *product(("m8n8k32", "m16n8k32", "m16n8k64"), ("s32",), ("u4", "s4"), ("",)),
        *product(("m8n8k128", "m16n8k128", "m16n8k256"), ("s32",), ("b1",), (".xor.popc", ".and.popc")),
    ]
    for shape, c, a, extra in products:
        m, n, k = _dimensions(shape)
        name = f"mma.sync.aligned.{shape}.row.col.{c}.{a}.{a}.{c}{extra}"
        operands = [
            _vector(f"<{sign}{_PACKED.get(kind, 'b32')}>", _registers(kind, count))
            for sign, kind, count in (("=", c, m * n), ("", a, m * k), ("", a, k * n), ("", c, m * n))
        ]
        yield name, f"{name} {', '.join(operands)};"
    mixed = "mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32"
    yield mixed, f"{mixed} {{<=b32>, <=b32>}}, {{<b32>}}, {{<b32>}}, {{<b32>, <b32>}};"
    shapes = ("m16n16k16", "m8n32k16", "m32n8k16")
    for shape, c, a, layouts in (
        *product(shapes, ("f32",), ("f16", "bf16"), ("row col row", "col row col")),
        *product(shapes, ("f16",), ("f16",), ("row row col",)),
        *product(shapes, ("s32",), ("s8",), ("col col row",)),
        ("m16n16k8", "f32", "tf32", "row col row"),
        ("m8n8k4", "f64", "f64", "col row col"),
        ("m8n8k32", "s32", "u4", "row col row"),
        ("m8n8k32", "s32", "s4", "row col col"),
    ):
        yield f"wmma {shape} {c} {a} {layouts}", _through_memory(shape, c, a, layouts.split())
    for count, transposed in product((1, 2, 4), ("", ".trans")):
        ending = f"sync.aligned.m8n8.x{count}{transposed}.shared.b16"
        fill = f"bar.warp.sync -1; st.shared.v4.b32 [<shared>], {_vector('<b32>', 4)}; bar.warp.sync -1;"
        yield f"ldmatrix.{ending}", f"{fill} ldmatrix.{ending} {_vector('<=b32>', count)}, [<shared>];"
        yield (
            f"stmatrix.{ending}",
            (
                f"{fill} stmatrix.{ending} [<shared>], {_vector('<b32>', count)}; bar.warp.sync -1;"
                f" ld.shared.v4.b32 {_vector('<=b32>', 4)}, [<shared>];"
            ),
        )
    yield simple("movmatrix.sync.aligned.m8n8.trans.b16", "b32", "b32")


def _through_memory(shape, c, a, layouts):
    """Only memory shows wmma's matrices, since their layout in registers is not defined."""
    m, n, k = _dimensions(shape)
    text, registers = "bar.warp.sync -1;", {}
    for place, (role, kind, count) in enumerate((("a", a, m * k), ("b", a, k * n), ("c", c, m * n))):
        size = 8 if role != "c" and kind == "f16" else _registers(kind, count)
        word = "b64" if kind == "f64" else "b32"
        registers[role] = "{" + ", ".join(f"{role}{i}" for i in range(size)) + "}"
        fill = _vector(f"<{_PACKED.get(kind, 'b32')}>", 128 // bits_of(word))
        text += "".join(
            f" st.v{128 // bits_of(word)}.{word} [<generic>+{1024 * place + half}], {fill};" for half in (0, 16)
        )
        text += f" .reg .{word} {role}<{size}>; bar.warp.sync -1;"
        text += f" wmma.load.{role}.sync.aligned.{layouts[place]}.{shape}.{kind}"
        text += f" {registers[role]}, [<warp>+{1024 * place}];"
    results = _vector("<=f64>" if c == "f64" else "<=b64>", 2)
    types = f"{c}.{c}" if a == "f16" else f"{c}.{a}.{a}.{c}"
    return (
        f"{text} wmma.mma.sync.aligned.{layouts[0]}.{layouts[1]}.{shape}.{types}"
        f" {', '.join(registers[role] for role in 'cabc')};"
        f" wmma.store.d.sync.aligned.{layouts[2]}.{shape}.{c} [<warp>+2048], {registers['c']}; bar.warp.sync -1;"
        f" ld.v2.b64 {results}, [<generic>+2048]; ld.v2.b64 {results}, [<generic>+2064];"
    )


EXACT = {
    family.__name__: dict(family())
    for family in (
        *(integer_arithmetic, bit_operations, float_arithmetic, fused_arithmetic, comparisons),
        *(integer_conversions, float_conversions, memory_accesses, threads_together, matrices),
    )
}
