// A kernel's thread, and the loop that runs a block's threads. Every translated module starts with this.
//
// These headers include nothing from the standard library, which would take longer to compile than most kernels.
#pragma once

#include "abi.h"

#define INLINE static inline __attribute__((always_inline))
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

using u128 = unsigned __int128;

#if defined(__has_builtin)
#if __has_builtin(__builtin_bit_cast)
#define BITS(type, ...) __builtin_bit_cast(type, __VA_ARGS__)
#endif
#endif
#ifndef BITS
#define BITS(type, ...) copy_bits<type>(__VA_ARGS__)
template <class To, class From> INLINE To copy_bits(From from) {
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}
#endif

struct Thread {
    BlockView block;
    Triple index;
    u32 rank;
    u32 polls;        // see `poll`
    u64 last_polled;  // see `before_volatile_load`
    bool exited;      // from inside a function that the kernel called
};

template <void kernel(Thread&)> static void run_threads(Cursor* cursor) {
    Thread t;
    t.block = cursor->view;
    const u32 threads = cursor->threads;
    const Triple* indexes = cursor->indexes;
    for (u32 rank = cursor->started; rank < threads; rank++) {
        cursor->running = t.rank = rank;
        t.index = indexes[rank];
        t.polls = t.last_polled = t.exited = 0;
        kernel(t);
        // No thread is resumed until all have started, so this says that another loop took over.
        if (cursor->started == threads) return;
    }
    cursor->started = threads;
}

[[noreturn]] INLINE void fail(Thread& t, Status status, const char* message) {
    t.block.services->fail(status, message);
    __builtin_unreachable();
}

// A thread runs until it must wait, so one that may be polling memory has to give the others a turn.
// An access has more weight the more likely it is to be part of such a loop.
enum Weight { productive = 1, unproductive = 8, certain = 256 };

INLINE void poll(Thread& t, Weight weight) {
    if (UNLIKELY((t.polls += weight) >= certain)) {
        t.polls = 0;
        t.block.services->sleep(0);
    }
}
