"""Buffers in words and in trace fields. The caller holds the state's lock."""

from cudrv import _trace
from cudrv._messages import show_bytes
from cudrv._residency.buffer import Buffer

_LOSSES_LISTED = 10


def losses(buffers: list[Buffer]) -> str:
    """Return the end of a sticky error's message, which lists the arrays whose results were lost."""
    lines = [line for buffer in buffers for line in _lines(buffer)]
    if len(lines) > _LOSSES_LISTED:
        lines[_LOSSES_LISTED:] = [f"  and {len(lines) - _LOSSES_LISTED} more"]
    return "\nThe results in these arrays were lost:\n" + "\n".join(lines) if lines else ""


def _lines(buffer: Buffer) -> list[str]:
    if not buffer.holds:
        alive = buffer() is not None and buffer.site is not None
        return [f"  a DeviceArray of {show_bytes(buffer.nbytes)}, made at {_trace.show_site(buffer.site)}"] * alive
    lines = []
    for hold in buffer.holds:
        array = hold.array()
        what = show_bytes(hold.high - hold.low) if array is None else f"{array.dtype}{list(array.shape)}"
        lines.append(f"  {what}, held by {hold.kind.value} at {_trace.show_site(hold.site)}")
    return lines


def fields(buffer: Buffer) -> _trace.Fields:
    """Describe a buffer to a trace that begins while it exists."""
    host, pins = buffer.host, () if buffer.pins is None else buffer.pins.by_holder.values()
    assert buffer.current is not None
    return {
        "key": buffer.key,
        "nbytes": buffer.nbytes,
        "size": buffer.size,
        "managed": buffer.managed,
        "current": buffer.current.value,
        "evicted": host is not None and host.evicted,
        "rent": 0 if host is None else host.bytes_moved_since_eviction,
        "holds": [[hold.key, hold.low, hold.high, hold.owner_id, hold.owned, hold.kind.value] for hold in buffer.holds],
        "through": [hold.key for hold in buffer.holds if hold.write_through],
        "pins": [[pin.key, pin.kind.value] for pin in pins],
    }
