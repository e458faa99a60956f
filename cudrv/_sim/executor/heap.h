// The heap behind a kernel's malloc and new. It is one mapping of a fixed size, which a context owns.
//
// The mapping is a `Heap` and then chunks, end to end, each behind a header. It starts as zeros. Kernels of
// different streams share it, under `locked`. A fault may leave that set, but also ends the context.
#pragma once

#include <sched.h>

#include "state.h"

struct Chunk {
    u64 size;  // with this header
    u64 mark;  // tells a chunk in use from a free one, and from what a wild pointer leads to
};

struct alignas(16) Heap {
    bool locked;
    u64 rover;    // the offset at which the next search starts
    u64 refused;  // the least size that found no room since the last free, or 0

    Chunk* at(u64 offset) { return (Chunk*)((char*)this + offset); }
    void lock() {
        while (__atomic_test_and_set(&locked, __ATOMIC_ACQUIRE)) sched_yield();
    }
    void unlock() { __atomic_clear(&locked, __ATOMIC_RELEASE); }
};

constexpr u64 in_use = 0xA110CA7EDA110CA7;

static Chunk* find_room(Heap& heap, u64 start, u64 end, u64 size) {
    for (u64 offset = start; offset < end; offset += heap.at(offset)->size) {
        Chunk* chunk = heap.at(offset);
        if (!chunk->size || chunk->size % sizeof(Chunk) || chunk->size > end - offset)
            fail(illegal_address, "found that the heap had been overwritten");
        if (chunk->mark == in_use) continue;
        // Free neighbours are joined here, so that freeing needs no search.
        for (Chunk* next; chunk->size < size && offset + chunk->size < end; chunk->size += next->size)
            if ((next = heap.at(offset + chunk->size))->mark == in_use || !next->size) break;
        if (chunk->size < size) continue;
        if (chunk->size > size) *heap.at(offset + size) = {chunk->size - size, 0};
        *chunk = {size, in_use};
        heap.rover = offset;
        return chunk;
    }
    return nullptr;
}

static u64 heap_allocate(u64 wanted) {
    Heap& heap = *self->launch.heap;
    const u64 first = sizeof(Heap), end = self->launch.heap_bytes;
    const u64 size = wanted < end ? (wanted + 2 * sizeof(Chunk) - 1) / sizeof(Chunk) * sizeof(Chunk) : end;
    heap.lock();
    if (!heap.rover) *heap.at(heap.rover = first) = {end - first, 0};
    Chunk* chunk = nullptr;
    if (!heap.refused || size < heap.refused) {
        chunk = find_room(heap, heap.rover, end, size);
        if (!chunk) chunk = find_room(heap, heap.rover = first, end, size);
        if (!chunk) heap.refused = size;
    }
    heap.unlock();
    self->lacked_heap |= !chunk;
    return chunk ? u64(chunk + 1) : 0;
}

static void heap_release(u64 address) {
    if (!address) return;
    Heap& heap = *self->launch.heap;
    const u64 offset = address - u64(&heap) - sizeof(Chunk);
    if (offset >= self->launch.heap_bytes || offset % sizeof(Chunk) || heap.at(offset)->mark != in_use)
        fail(illegal_address, "freed memory twice, or memory that malloc did not give it");
    heap.lock();
    heap.at(offset)->mark = heap.refused = 0;
    heap.unlock();
}
