"""The generated launcher: one function for each kernel, with a branch for each case that its plan has learnt.

A loop over the parameters would double the cost of a launch. The launcher holds no rule of its own: the kinds of
argument supply its guards, and a call that passes none of them takes the general path. It holds the state's lock from
reading the pointers until they are stamped and submitted, and so it needs no lease.
"""

import functools
import itertools
import struct
import textwrap
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

from cudrv import _current, _dynamo, _trace
from cudrv._call import capture, gaps
from cudrv._errors import OutOfMemoryError
from cudrv._host import copy_bytes
from cudrv._launch import keywords
from cudrv._marshal.case import Case, Plain
from cudrv._residency.buffer import BLOCK_ALIGNMENT
from cudrv._residency.residency import Residency, open_states, others_hold_ranges
from cudrv._residency.span import WRITE
from cudrv._signals import reraise_if_signalled

_PAIRS_WRITTEN_OUT = 4  # with more plain arrays than this, they are sorted to find any overlap

_LAUNCHER = """
def launch(target, /, {arguments}*extra):
    {preamble}
    if (current.ever_entered and local_state() or current.default) is state and not extra and not owned():
        try:
            acquire(False) or contend()
            if obstacles or recordings or ptr_writable:
                pass
{cases}
            release()
        except BaseException as error:
            abort(error)
            raise
    target.call(({arguments}*extra,))
"""

# What goes wrong in packing is for the general path to explain, and it can make room for a launch.
_CASE = """
elif {conditions}:
    try:
        packed = {pack}
    except REFUSALS as error:
        reraise_if_signalled(error)
    else:
        {before}
        try:
            {submit}
        except OutOfMemoryError as error:
            reraise_if_signalled(error)
        else:
            memory.launches += 1
            {after}
            {end}
"""

_SUBMIT = "timeline.submit(target.launch, packed)"
_EMIT = "traced and trace.repeat(traced.events, traced.site)"
_TRIP = "target.launch, packed, scratch, staged, size"
_UPLOAD = "driver.upload(scratch, staged, size, home.handle)"
_DOWNLOAD = "driver.download(staged + first, scratch + first, size - first, home.handle)"


class _Statements(NamedTuple):
    """The parts of `_CASE` that depend on where the arguments are."""

    before: Sequence[str] = ()
    submit: str = _SUBMIT
    after: Sequence[str] = ()
    end: str = "return release()"


def _disjoint(*extents: tuple[int, int]) -> bool:
    return all(address + nbytes <= later for (address, nbytes), (later, _) in itertools.pairwise(sorted(extents)))


def names_for(memory: Residency) -> dict[str, object]:
    """Return the globals that the launcher's text uses, apart from a plan's own."""
    lock, copies = memory.lock, memory.copies
    return {
        "current": _current,
        "local_state": _current.local.get,
        "recordings": capture.recordings,
        "keep_dynamo_out": _dynamo.keep_out,
        "trace": _trace,
        "stopwatch": memory.streams.stopwatch,
        "REFUSALS": (struct.error, OverflowError, TypeError, ValueError),
        "OutOfMemoryError": OutOfMemoryError,
        "reraise_if_signalled": reraise_if_signalled,
        "copy_bytes": copy_bytes,
        "report_gap": gaps.report,
        "disjoint": _disjoint,
        "open_states": open_states,
        "others_hold_ranges": others_hold_ranges,
        "memory": memory,
        "lock": lock,
        **{name: getattr(lock, name) for name in ("owned", "acquire", "contend", "release", "abort")},
        "catch_up": lock.prepare,
        "obstacles": memory.obstacles,
        "ptr_writable": copies.ptr_writable,
        "copies": copies,
        "queue": memory.table.queue,
        "indexed": memory.table.index.entries,
        "lookup": memory.table.lookup,
        "make_ready": memory.buffers.make_ready,
        "touch": memory.lru.order.move_to_end,
        "lru": memory.lru,
        "order": memory.order,
        "home": memory.streams.home,
        "foreign": memory.streams.foreign,
        "deferred": memory.deferred.waiting,
        "edits": memory.edits,
        "driver": memory.driver,
        "transfer": copies.transfer,
        "take_slot": copies.transfer.slots.take,
    }


def _stream_conditions(case: Case) -> list[str]:
    """Return the conditions on a case's stream. They also set `timeline`."""
    if case.streams:
        first, *others = case.streams
        return [
            f"target.stream is None and target.reservation.timeline and (timeline := foreign(handle := {first}))",
            *(f"{other} == handle" for other in others),
            "not (timeline.transient and driver.stream_capturing(handle))",
            "not (trace.on or (edits.open and edits.reach_other_libraries()))",
        ]
    if case.plain:
        return ["(timeline := target.reservation.timeline) is home and (not trace.on or trace.files)"]
    return ["(timeline := target.reservation.timeline) is not None"]


def _caught_up(case: Case) -> str:
    """Return a condition that runs pending finalizers, and then tests again what the arguments are.

    None runs in another library's capture. A dead hold or pin may owe results to a host array, or stand for its
    address. Calls on plain or borrowed arrays may be all that a loop makes, so they do all that any operation does
    first.
    """
    due = "(queue or deferred)" if case.plain or case.streams else "queue and indexed"
    return f"not ({due} and (catch_up() or not ({' and '.join(case.type_tests) or True})))"


def _plain_conditions(plain: Sequence[Plain]) -> list[str]:
    """Return the conditions that plain arrays overlap nothing, and that a spare block and a slot await them.

    They lie in the page-locked slot as they do in the block, so they cross in one copy each way.
    """
    conditions = [f"not (indexed and lookup({at}, {at} + {nbytes}))" for at, nbytes, *_ in plain]
    if len(plain) > _PAIRS_WRITTEN_OUT:
        conditions.append(f"disjoint({', '.join(f'({at}, {nbytes})' for at, nbytes, *_ in plain)})")
    else:
        pairs = itertools.combinations(plain, 2)
        conditions += [f"not -{a.nbytes} < {a.address} - {b.address} < {b.nbytes}" for a, b in pairs]
    end = str(gaps.LEAST_BYTES if plain[0].access & WRITE else 0)
    for _, nbytes, offset, *_ in plain:
        conditions.append(f"({offset} := {end}) >= 0")
        end = f"{offset} + {nbytes} + -{nbytes} % {BLOCK_ALIGNMENT} + {gaps.LEAST_BYTES}"
    return [
        *conditions,
        f"transfer.is_small(size := {end}) and not (len(open_states) > 1 and others_hold_ranges(memory))",
        "(slot := take_slot()) and (scratch := lru.spare_block(size)) is not None",
    ]


class _Gap(NamedTuple):
    """The statements that fill a gap in the slot with its pattern, and that check it after the launch."""

    start: str  # an expression for its offset
    fill: str
    check: str  # empty if no written array lies beside it


def _gaps(case: Case, plain: Sequence[Plain]) -> list[_Gap]:
    """Return the gaps around the plain arrays, as `Placement` lays them out."""
    starts = ["0", *(f"{each.offset} + {each.nbytes}" for each in plain)]
    ends = [*(each.offset for each in plain), "size"]
    written = [None, *(each.name if each.access & WRITE else None for each in plain), None]
    bounds = list(zip(starts, ends, itertools.pairwise(written), strict=True))
    found = []
    for number, (start, end, (follows, precedes)) in enumerate(bounds if plain[0].access & WRITE else bounds[1:]):
        pattern, gap = case.constant(gaps.pattern(number)), f"contents[{start} : {end}]"
        check = f"{pattern}.startswith({gap}) or report_gap({gap}, {number}, {follows}, {precedes})"
        found.append(_Gap(start, f"{gap} = {pattern}[: {end} - ({start})]", check if follows or precedes else ""))
    return found


def _count(direction: str, moved: Sequence[Plain]) -> list[str]:
    sizes = " + ".join(each.nbytes for each in moved)
    return [f"copies.{direction}s += {len(moved)}", f"copies.bytes_{direction}ed += {sizes}"]


def _record_upload(plain: Sequence[Plain]) -> list[str]:
    return ["lru.table.count_spare_block()", *_count("upload", plain), _EMIT]


def _staging(plain: Sequence[Plain], around: Sequence[_Gap]) -> list[str]:
    """Return the statements that fill the slot. Arrays this small go up even if they are writeonly."""
    return [
        "staged, contents, slot.task = slot.address, slot.bytes, (home, tick)",
        "lru.stamp_spare_block(tick)",
        *(f"copy_bytes(staged + {each.offset}, {each.address}, {each.nbytes})" for each in plain),
        *(gap.fill for gap in around),
    ]


def _one_way(case: Case, plain: Sequence[Plain]) -> _Statements:
    """Return a launch that only reads its plain arrays. In a traced call, the tracer makes and times both steps."""
    return _Statements(
        before=[*_staging(plain, _gaps(case, plain)), f"traced or {_UPLOAD}"],
        submit=f"tracer.send_plain(traced, {_TRIP}, size) if traced else {_SUBMIT}",
        after=_record_upload(plain),
    )


def _round_trip(case: Case, plain: Sequence[Plain]) -> _Statements:
    """Return a launch that writes some of its plain arrays, and so waits for them to come down.

    The upload, the launch and the download are all made in the first of these ways that applies:

    - `sent`: `RoundTrips` has taken them as one graph, which times itself if the call is traced.
    - `traced`: the tracer makes them, between timing events.
    - Otherwise the launcher makes them itself.

    The choice is repeated at each step because a function that made it once would add its call to every launch.
    """
    around = _gaps(case, plain)
    checked = [gap for gap in around if gap.check]
    down = [each for each in plain if each.access & WRITE]
    return _Statements(
        before=[
            *_staging(plain, around),
            f"first = {checked[0].start}",
            f"(sent := trips.send({_TRIP}, first, traced is not False)) or traced or {_UPLOAD}",
        ],
        submit=f"sent or (tracer.send_plain(traced, {_TRIP}, first) if traced else {_SUBMIT})",
        after=[
            "home.tick = tick = tick + 1",  # the download has its own, since the launch's may have been marked already
            "slot.task = home, tick",
            "lru.stamp_spare_block(tick)",
            f"sent or traced or {_DOWNLOAD}",
            *_count("download", down),  # while the device works
            *_record_upload(plain),
            "traced and not sent and stopwatch.collect()",
            "home.spin(tick) or transfer.slots.wait(slot, lock.wait)",
            "traced and sent and traced.report_finished(trips.seconds(contents))",
            *(gap.check for gap in checked),
            *(f"copy_bytes({each.address}, staged + {each.offset}, {each.nbytes})" for each in down),
        ],
        end="release(); return None if sent else trips.count()",
    )


def _begin_tracing(case: Case, count: int) -> str:
    """Return a statement that sets `traced` to the call's `TracedCall`, or to False if nobody listens."""
    places = [each.address for each in case.plain]
    places.append(str(hash((*case.type_tests, *case.guards))))  # for what the case itself says of the spans
    places += [each.nbytes for each in case.plain]
    places += [f"{buffer}.key, {place}.offset, {nbytes}" for buffer, place, nbytes, _ in case.resident]
    arguments = f"timeline, ({keywords.arguments(count)}), ({', '.join(places)},), {len(case.plain)}"
    return f"traced = trace.on and tracer.begin({arguments})"


def case_text(case: Case, count: int, packer: str, variables: bool | None) -> str:
    """Return the launcher's branch for a case.

    `variables` is whether the kernel may write its module's variables, or None if there are none.
    """
    conditions = [*case.type_tests, *_stream_conditions(case), _caught_up(case)]
    conditions.append("(order.serial is None or order.serial is timeline)")
    if case.streams and (case.resident or variables is not None):
        conditions.append("not (timeline.transient and timeline.resume())")
    conditions += case.guards
    stamps = [f"{each.buffer}.{'written_at' if each.writes else 'read_at'} = " for each in case.resident]
    if variables is not None:
        conditions.append(
            "not variables.pending and loaded.variables_owner is variables.reference and "
            f"(loaded.{'writable_on' if variables else 'readable_on'} is timeline or variables.make_ready(timeline))"
        )
        stamps.append(f"loaded.{'written_at' if variables else 'read_at'} = ")
    before = [*case.statements, *(f"touch({each.buffer})" for each in case.resident)]
    before.append(f"{''.join(stamps)}timeline.tick = tick = timeline.tick + 1")
    if not case.streams:  # a traced call on tensors takes the general path
        before.insert(0, _begin_tracing(case, count))
    if case.plain:
        plain = sorted(case.plain, key=lambda each: each.access & WRITE)  # so that the results come down together
        conditions += _plain_conditions(plain)
        statements = _round_trip(case, plain) if plain[-1].access & WRITE else _one_way(case, plain)
    elif not case.streams:
        # Finalizers come first, as on the general path, so that a replay may take either.
        emit = "traced and ((queue or deferred) and catch_up() or trace.repeat(traced.events, traced.site))"
        statements = _Statements(after=[emit])
    else:  # our own memory needs an exact mark on their stream; theirs needs none
        statements = _Statements(after=["timeline.finish()"] if stamps else [])
    return _CASE.format(
        conditions=" and ".join(conditions),
        pack=f"{packer}({', '.join(case.values)})",
        before="; ".join([*before, *statements.before]),
        submit=statements.submit,
        after="; ".join(statements.after),
        end=statements.end,
    )


@functools.lru_cache(256)
def launcher_code(count: int, cases: tuple[str, ...], beside_torch: bool) -> CodeType:
    """Compile a launcher with `count` parameters, and these branches."""
    preamble = "keep_dynamo_out()" if beside_torch else ""
    text = textwrap.indent("".join(cases), " " * 12)
    return keywords.code_of(_LAUNCHER.format(preamble=preamble, arguments=keywords.arguments(count), cases=text))
