// Loads, stores, atomics and the barriers that live in shared memory.
//
// An address in the shared space is an offset into the block's shared memory. In every other space, and as a
// generic address, it is the host's own. The host's page protection finds the wild ones.
#pragma once

#include "floats.h"

template <u32 size> INLINE u8* aligned(u64 address) {
    if (address % size) __builtin_trap();  // the executor takes this signal for a misaligned address
    return (u8*)address;
}

[[noreturn]] __attribute__((cold, noinline)) static inline void fail_shared(const Services* services, bool misaligned) {
    if (misaligned) __builtin_trap();
    services->fail(illegal_address, "went past the end of its static and dynamic shared memory");
    __builtin_unreachable();
}

template <u32 size> INLINE u8* shared(Thread& t, u32 offset) {
    // Rotating moves the bits that should be zero to the top, so that one comparison makes both checks.
    const u32 shift = __builtin_ctz(size), rotated = offset >> shift | offset << (-shift & 31);
    if (rotated >= t.block.shared_end / size) fail_shared(t.block.services, offset % size);
    return t.block.shared + offset;
}

INLINE bool is_shared(Thread& t, u64 address) { return address - u64(t.block.shared) < t.block.shared_end; }

// Code that is older than __syncwarp counts on a warp's lanes making their volatile accesses together, as
// they do on a GPU unless they have diverged. A thread that reads one address again is waiting for another.
INLINE void before_volatile_load(Thread& t, u32 place, const void* address) {
    if (u64(address) == t.last_polled) t.block.services->sleep(0);
    else t.block.services->converge(place);
    t.last_polled = u64(address);
}

INLINE void before_volatile_store(Thread& t, u32 place) {
    t.block.services->converge(place);
    t.last_polled = 0;
}

// Atomics are real, because kernels of different streams can run at the same time.
template <class T, class Update> INLINE T update(Thread& t, u8* address, Update next) {
    T old = *(volatile T*)address, wanted;
    // What changes nothing needs no write, which makes the wait for a lock much cheaper.
    while ((wanted = next(old)) != old && !__sync_bool_compare_and_swap((T*)address, old, wanted))
        old = *(volatile T*)address;
    __atomic_thread_fence(__ATOMIC_ACQ_REL);
    poll(t, wanted == old ? unproductive : productive);
    return old;
}

template <class T> INLINE T compare_and_swap(Thread& t, u8* address, T expected, T value) {
    const T old = __sync_val_compare_and_swap((T*)address, expected, value);
    poll(t, old != expected ? certain : old == value ? unproductive : productive);
    return old;
}

static inline void copy_padded(u8* to, const u8* from, u32 size, u32 copied) {
    for (u32 i = 0; i < size; i++) to[i] = i < copied ? from[i] : 0;
}

static inline void copy_bulk(Thread& t, u8* to, const u8* from, u32 size) {
    if (size % 16) __builtin_trap();
    const u64 in_shared = u64(is_shared(t, u64(to)) ? to : from);
    if (size && !is_shared(t, in_shared + size - 1)) fail_shared(t.block.services, false);
    __builtin_memmove(to, from, size);
}

// An mbarrier. Its layout is the simulator's own, since PTX makes it opaque.
struct MemoryBarrier {
    u64 expected : 20, pending : 20;
    s64 bytes : 23;  // that asynchronous copies still owe
    u64 phase : 1;

    // Returns the state before, which names the phase that the arrivals belong to.
    u64 advance(u32 arrivals, s32 more_bytes) {
        const u64 before = BITS(u64, *this);
        pending -= arrivals, bytes += more_bytes;
        if (!pending && !bytes) pending = expected, phase ^= 1;
        return before;
    }
};

INLINE bool has_left_phase(Thread& t, const MemoryBarrier* barrier, u32 parity) {
    if (barrier->phase != (parity & 1)) return true;
    poll(t, certain);
    return false;
}
