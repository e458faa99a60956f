"""The PTX functions that a checked module gains."""

from cudrv._compile import ptx
from cudrv._compile.checks.table import MOST_RANGES, SYMBOL, field, pair_offset

# A suppressed load gives zero, on which a loop may spin for ever. After this many, a thread that makes another exits.
_MOST_FAULTS = 1 << 20
_PARAMETER_BYTES = 32768
_GRID_BARRIER_BYTES = 64

_REPORT = ".func cudrv_report(.param .b64 site, .param .b64 address, .param .b64 offset, .param .b64 extent)"
_ALLOWED = ".func (.param .b32 allowed) cudrv_allowed(.param .b64 address, .param .b64 size)"
_MALLOC = ".func (.param .b64 pointer) cudrv_malloc(.param .b64 size)"


def call(function: str, *arguments: str, result: str = "") -> str:
    """Write the PTX of a call. Its arguments have 64 bits, and its result 32."""
    names = [f"cudrv_argument{index}" for index in range(len(arguments))]
    passed = "".join(f".param .b64 {n}; st.param.b64 [{n}], {v}; " for n, v in zip(names, arguments, strict=True))
    if not result:
        return f"{{ {passed}call {function}, ({', '.join(names)}); }}"
    made = f"call (cudrv_result), {function}, ({', '.join(names)});"
    return f"{{ {passed}.param .b32 cudrv_result; {made} ld.param.b32 {result}, [cudrv_result]; }}"


def declarations(module: ptx.Module, words: int) -> str:
    dynamic = [each.alignment for each in module.variables.values() if each.space == "shared" and not each.size]
    return f"""
.visible .global .align 16 .b8 {SYMBOL}[{pair_offset(words + MOST_RANGES)}];
.extern .shared .align {max([16, *dynamic])} .b8 cudrv_dynamic_shared[];
{_REPORT};
{_ALLOWED};
{f"{_MALLOC};" * ("malloc" in module.functions)}
"""


def definitions(module: ptx.Module, words: int, races: bool) -> str:
    return _report() + _allowed(module, words) + (_malloc(races) if "malloc" in module.functions else "")


def _report() -> str:
    values = "".join(
        f"ld.param.b64 %v, [{name}]; st.global.b64 [{field('fault', name)}], %v;\n"
        for name in ("site", "address", "offset", "extent")
    )
    indexes = "".join(
        f"mov.u32 %i, %{register}.{axis}; st.global.u32 [{field('fault', name)}+{4 * number}], %i;\n"
        for name, register in (("block", "ctaid"), ("thread", "tid"))
        for number, axis in enumerate("xyz")
    )
    return f"""
{_REPORT} {{
.reg .b64 %v; .reg .b32 %i; .reg .pred %p;
atom.global.add.u64 %v, [{field("faults")}], 1;
setp.gt.u64 %p, %v, {_MOST_FAULTS}; @%p exit;
setp.ne.u64 %p, %v, 0; @%p bra done;
{values}{indexes}done: ret;
}}
"""


def _accept_within(size: str | int) -> str:
    """Write PTX that jumps to `yes` if the access lies within `size` bytes from %start."""
    return (
        f"sub.s64 %v, %address, %start; setp.lt.u64 %p, %v, {size}; add.s64 %v, %v, %size; "
        f"setp.le.and.u64 %p, %v, {size}, %p; @%p bra yes;\n"
    )


def _other_memory(module: ptx.Module) -> str:
    """Write PTX that accepts an access to one of the module's variables, or to the driver's barrier for a grid."""
    code = "".join(
        f"mov.u64 %start, {name}; cvta.{each.space}.u64 %start, %start; {_accept_within(each.size)}"
        for name, each in module.variables.items()
        if each.has_storage
    )
    if "%envreg1" in module.text:  # cooperative groups find the grid's barrier there
        code += "mov.u32 %i, %envreg2; mov.u32 %j, %envreg1; mov.b64 %start, {%i, %j}; setp.eq.u64 %p, %start, 0;"
        code += f"@%p bra no; {_accept_within(_GRID_BARRIER_BYTES)}"
    return code


def _allowed(module: ptx.Module, words: int) -> str:
    """Write the function that says whether a generic address is in any memory that the kernel has a right to."""
    other_blocks = "isspacep.shared::cluster %p, %address; @%p bra yes;" if "mapa" in module.mentions else ""
    return f"""
{_ALLOWED} {{
.reg .b64 %address, %size, %start, %extent, %v, %low, %high, %middle; .reg .b32 %i, %j; .reg .pred %p;
ld.param.b64 %address, [address]; ld.param.b64 %size, [size];
mov.u64 %low, 0; ld.global.nc.u64 %high, [{field("ranges")}];
search:
setp.ge.u64 %p, %low, %high; @%p bra elsewhere;
add.s64 %middle, %low, %high; shr.u64 %middle, %middle, 1;
mov.u64 %v, {SYMBOL}; mad.lo.s64 %v, %middle, 16, %v;
ld.global.nc.v2.u64 {{%start, %extent}}, [%v+{pair_offset(words)}];
{_accept_within("%extent")}
setp.lt.u64 %p, %address, %start; @%p mov.u64 %high, %middle; @!%p add.s64 %low, %middle, 1;
bra search;
elsewhere:
isspacep.local %p, %address; @%p bra yes;
isspacep.shared %p, %address; @!%p bra not_shared;
cvta.to.shared.u64 %v, %address; cvt.u32.u64 %i, %v;
{within_shared("%i", "%j", "%v", "%size", "%p")} @%p bra yes; bra no;
not_shared:
{other_blocks}
ld.global.cg.u64 %start, [{field("heap")}]; ld.global.cg.u64 %extent, [{field("heap")}+8];
setp.ge.u64 %p, %address, %start; setp.lt.and.u64 %p, %address, %extent, %p; @%p bra yes;
ld.global.cg.u64 %start, [{field("parameters")}]; setp.eq.u64 %p, %start, 0; @%p bra variables;
sub.s64 %start, %start, {_PARAMETER_BYTES}; {_accept_within(2 * _PARAMETER_BYTES)}
variables:
{_other_memory(module)}
no: mov.u32 %i, 0; st.param.b32 [allowed], %i; ret;
yes: mov.u32 %i, 1; st.param.b32 [allowed], %i; ret;
}}
"""


def within_shared(address: str, spare: str, wide_spare: str, size: str | int, result: str) -> str:
    """Is an access within the block's shared memory, which the dynamic part ends? It overwrites `address`.

    In a cluster the top byte of an address is the block's rank.
    """
    return (
        f"and.b32 {address}, {address}, 0xFFFFFF; mov.u32 {spare}, cudrv_dynamic_shared; "
        f"and.b32 {spare}, {spare}, 0xFFFFFF; sub.s32 {address}, {spare}, {address}; "
        f"mov.u32 {spare}, %dynamic_smem_size; add.s32 {address}, {address}, {spare}; "
        f"cvt.s64.s32 {wide_spare}, {address}; setp.ge.s64 {result}, {wide_spare}, {size};"
    )


def _malloc(races: bool) -> str:
    """Write a wrapper of `malloc` that records the bounds of the heap, so that accesses to it can be accepted."""
    return f"""
{_MALLOC} {{
.reg .b64 %pointer, %size, %end; .reg .pred %p;
ld.param.b64 %size, [size];
{{ .param .b64 a; st.param.b64 [a], %size; .param .b64 r; call (r), malloc, (a); ld.param.b64 %pointer, [r]; }}
setp.eq.u64 %p, %pointer, 0; @%p bra done;
{f"observe.allocation {field('race')}, %pointer, %size;" * races}
add.s64 %end, %pointer, %size;
atom.global.min.u64 %size, [{field("heap")}], %pointer; atom.global.max.u64 %size, [{field("heap")}+8], %end;
membar.gl;
done: st.param.b64 [pointer], %pointer; ret;
}}
"""
