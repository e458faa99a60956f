"""Work on other libraries' arrays or streams: ordering it against theirs, and keeping their arrays alive."""

from collections.abc import Callable

from cudrv._call.work import Work
from cudrv._errors import Error
from cudrv._locks import under
from cudrv._residency.residency import Residency
from cudrv._residency.span import WRITE
from cudrv._streams.timeline import Timeline

_kept_loaded: set[object] = set()  # the kernels in other libraries' graphs, whose ends we never hear of


def _timelines(memory: Residency, work: Work, timeline: Timeline) -> list[Timeline]:
    """Return the work's own timeline, and then those of the streams that its borrowed arrays come with."""
    return list(dict.fromkeys([timeline, *(memory.streams.foreign(array.stream) for array, _ in work.borrowed)]))


def _tell_of_writes(work: Work) -> None:
    for array, access in work.borrowed:
        if access & WRITE and array.on_write is not None:
            array.on_write()


def _submit_untimed(work: Work, timeline: Timeline) -> None:
    """Submit work to a capturing stream. It is not timed, since the events would become part of that graph."""
    timeline.time_as(None)
    work.submit([], timeline)


def record_in_their_capture(memory: Residency, work: Work, timeline: Timeline) -> bool:
    """Add work to another library's stream capture, or return False if none of its streams is capturing.

    It makes no driver call that could spoil a capture.
    """
    timelines = _timelines(memory, work, timeline)
    if not any(each.transient and memory.driver.stream_capturing(each.handle) for each in timelines):
        return False
    if work.spans or not all(array.reuse_ordered for array, _ in work.borrowed):
        problem = "takes an array that is not that library's. Convert it first, as with torch.from_dlpack"
    elif work.has_textures:
        problem = "takes a Texture, which that graph would not keep alive. Use cudrv.capture instead"
    elif len(timelines) > 1:
        problem = "would go on a stream other than the capturing one. Leave out stream="
    elif work.variables or work.code is None:
        problem = "has module variables, or is itself a graph. Use cudrv.capture instead"
    else:
        _kept_loaded.add(work.code)
        _tell_of_writes(work)
        under(memory.lock.raw, _submit_untimed, work, timeline)
        return True
    raise Error(f"{work.name} cannot be part of another library's graph capture: it {problem}.")


def ordered_with_producers(memory: Residency, work: Work, timeline: Timeline, submit: Callable[[], None]) -> None:
    """Call `submit` so that it comes after the producers' earlier work, and before their later work.

    A producer is the stream that a borrowed array comes with. The caller holds the lock.
    """
    _, *producers = timelines = _timelines(memory, work, timeline)
    for each in timelines:
        if each.transient:
            each.resume()
    memory.deferred.limit_borrowed()
    for producer in producers:
        producer.advance()
        producer.finish()
        timeline.follow(producer, producer.tick)
    _tell_of_writes(work)
    try:
        submit()
    finally:
        on_own_stream = memory.streams.foreign
        kept = [a for a, _ in work.borrowed if not (a.reuse_ordered and on_own_stream(a.stream) is timeline)]
        if kept:
            memory.deferred.keep([(timeline, timeline.tick)], kept, sum(array.nbytes for array in kept))
    timeline.finish(contested=True)
    for producer in producers:
        producer.follow(timeline, timeline.tick)
