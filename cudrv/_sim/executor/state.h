// The executor's data. A worker runs one launch at a time, and all of this but the heap belongs to one worker.
#pragma once

#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <time.h>

#include "abi.h"

constexpr u32 max_threads = 1024;
constexpr u32 max_parameter_bytes = 32768;
constexpr u32 barriers_per_block = 16;

struct Heap;

struct Launch {  // LAUNCH in native.py; the parameters follow it
    void (*entry)(Cursor*);
    Heap* heap;
    u64 heap_bytes;
    u32 dynamic_start;    // where static shared memory ends
    u32 resident_blocks;  // how many the device could hold at once
    u32 multiprocessors, clock_khz, cooperative;
    Triple grid, block;
    u32 dynamic_bytes;
};

struct Result {
    double seconds;
    int finished, status;
    char message[300];
};

enum class Waiting {
    nothing,
    barrier,      // for the rest of its warp to arrive there
    other_warps,  // at a barrier where its own warp has been counted
    collective,
    convergence,
    time,
};

// A stack, with the thread that waits on it.
struct Fiber {
    jmp_buf resume;
    Waiting waiting;
    u32 key;  // the barrier's index, the collective's mask, or the place to converge at
    u32 expected, passed_over, answer;
    bool waits, predicate;
    bool fresh;  // has nothing to resume
    Combine combine;
    void* own;
    u64 wake_time;
    Fiber* next_idle;
    Fiber* next_made;
    char* stack;
};

struct Barrier {
    u32 warps, expected, votes;  // `expected` counts threads, and is 0 for all of them
};

// Room for one resident block. Its table of threads and its shared memory follow it.
struct Block {
    Cursor cursor;
    u32 suspended;
    Fiber** threads;  // by rank; null unless suspended
    Barrier barriers[barriers_per_block];
    Block* next;  // among the resident ones, or the spare ones
    Block* next_made;
};

struct Worker {
    pthread_t thread;
    sem_t begin, end;
    Worker* next_idle;
    Launch launch;
    alignas(256) u8 parameters[max_parameter_bytes];
    Triple indexes[max_threads];
    Result result;
    volatile sig_atomic_t running, cancelled;
    jmp_buf escape, scheduler;
    Fiber *idle_fibers, *made_fibers, *fiber;
    Block *made_blocks, *block;
    u64 wake_time;       // of the first sleeper
    u32 grid_barrier[2];  // cooperative groups count in the second word
    bool lacked_grid_barrier, lacked_heap;
};

static thread_local Worker* self;

static u64 now(clockid_t clock = CLOCK_MONOTONIC) {
    timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static timespec to_timespec(u64 nanoseconds) {
    return {time_t(nanoseconds / 1000000000), long(nanoseconds % 1000000000)};
}

// Ends the launch. An empty message is for an end that the kernel or the host asked for.
[[noreturn]] static void fail(int status, const char* message) {
    Worker& w = *self;
    w.running = false;
    w.result.status = status;
    if (*message) {
        char* text = w.result.message;
        const size_t room = sizeof w.result.message;
        size_t used = snprintf(text, room, "%s", message);
        if (w.block) {
            const Triple b = w.block->cursor.view.index, t = w.indexes[w.block->cursor.running];
            used += snprintf(text + used, room - used, ", in block (%u, %u, %u), thread (%u, %u, %u)", b.x, b.y, b.z,
                             t.x, t.y, t.z);
        }
        if (w.lacked_heap)
            snprintf(text + used, room - used, ", after malloc or new found no room in the heap of %llu MiB",
                     w.launch.heap_bytes >> 20);
    }
    _longjmp(w.escape, 1);
}
