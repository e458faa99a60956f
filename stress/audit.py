"""The invariants of a memory table's own records, by recount."""

from collections import Counter


def audit_table(table, blocks):
    """`blocks` is an independent account of the table's allocations: bytes by pointer."""
    entries = [(entry.ptr, entry.size) for entry in table._entries.values() if entry.managed and entry.size]
    nursery = [(ptr, size) for size, ptr in table._nursery._contents()]
    places = Counter(entries + nursery)
    assert places == Counter(blocks.items()), f"blocks {blocks}, but entries {entries} and nursery {nursery}"
    assert table._blocks == blocks, f"the table lists {table._blocks}, but has allocated {blocks}"
    assert table._live_bytes == sum(size for _, size in entries), "live bytes differ from a recount"
    assert table._held_bytes == sum(blocks.values()), "live plus nursery bytes differ from a recount"
    assert table._nursery.size() == sum(size for _, size in nursery), "nursery bytes differ from a recount"
    assert table._peak_bytes >= table._held_bytes, "the peak is below the present"


def audit_state(state, blocks):
    """Between operations."""
    audit_table(state.memory_table, blocks)
    lru = state._memory.lru
    assert not lru.leases, "a lease outlived its call"
    assert lru._pinned_bytes == sum(entry.size for entry in lru.pinned), "pinned bytes differ from a recount"
    for entry in state.memory_table._entries.values():
        if entry.managed and entry.size:
            assert entry in lru.order or entry in lru.pinned, "a block is not pinned, yet could never be evicted"
