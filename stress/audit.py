"""The invariants of a memory table's own records, by recount."""

from collections import Counter


def audit_table(table, blocks):
    """`blocks` is an independent account of the table's allocations: bytes by pointer."""
    entries = [(entry.ptr, entry.size) for entry in table.entries.values() if entry.managed and entry.size]
    nursery = [(ptr, size) for size, ptr in table.nursery.contents()]
    places = Counter(entries + nursery)
    assert places == Counter(blocks.items()), f"blocks {blocks}, but entries {entries} and nursery {nursery}"
    assert table.blocks == blocks, f"the table lists {table.blocks}, but has allocated {blocks}"
    reserved = sum(table.reserved.values())
    assert table.live_bytes == reserved + sum(size for _, size in entries), "live bytes differ from a recount"
    assert table.held_bytes == reserved + sum(blocks.values()), "live plus nursery bytes differ from a recount"
    assert table.nursery.size() == sum(size for _, size in nursery), "nursery bytes differ from a recount"
    assert table.peak_bytes >= table.held_bytes, "the peak is below the present"


def audit_state(state, blocks):
    """Between operations."""
    audit_table(state._runtime.memory.table, blocks)
    lru = state._runtime.memory.lru
    assert not lru.leases, "a lease outlived its call"
    pinned = sum(lru.table.reserved.values()) + sum(entry.size for entry in lru.pinned)
    assert lru.pinned_bytes == pinned, "pinned bytes differ from a recount"
    for entry in state._runtime.memory.table.entries.values():
        if entry.managed and entry.size:
            assert entry in lru.order or entry in lru.pinned, "a block is not pinned, yet could never be evicted"
