// Stacks for the threads that have to wait.
//
// A block's threads run as a plain loop on one fiber. A thread that has to wait keeps that fiber, and the loop
// carries on in a new one, so only kernels that synchronise pay for it. Fibers are kept for reuse.
// swapcontext makes a system call at every switch, so a context only starts a fiber, and longjmp resumes it.
#pragma once

#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "state.h"

constexpr size_t fiber_stack_bytes = 640 << 10;  // a GPU thread has at most 512 KiB
constexpr size_t fiber_guard_bytes = 64 << 10;

// A cancellation must not cut calloc short, since the C library's lock would stay held.
static void* allocate_zeros(Worker& w, size_t size) {
    w.running = false;
    void* memory = calloc(1, size);
    w.running = true;
    if (w.cancelled) fail(launch_failed, "");
    if (!memory) fail(out_of_resources, "needs more memory than the host has");
    return memory;
}

static void switch_to_scheduler(Worker& w) {
    if (!_setjmp(w.fiber->resume)) _longjmp(w.scheduler, 1);
}

static void fiber_main() {
    Worker& w = *self;
    for (;;) {
        w.launch.entry(&w.block->cursor);
        w.fiber->next_idle = w.idle_fibers;
        w.idle_fibers = w.fiber;
        switch_to_scheduler(w);
    }
}

__attribute__((noinline)) static void start_fiber(Fiber* fiber) {
    static thread_local size_t stagger;  // stacks that all ended on a page boundary would fight for the cache
    ucontext_t context;
    getcontext(&context);
    stagger = (stagger + 448) % 4096;
    context.uc_stack.ss_sp = fiber->stack;
    context.uc_stack.ss_size = fiber_stack_bytes - stagger;
    context.uc_link = nullptr;
    makecontext(&context, fiber_main, 0);
    fiber->fresh = false;
    setcontext(&context);
}

static Fiber* take_fiber(Worker& w) {
    if (Fiber* fiber = w.idle_fibers) {
        w.idle_fibers = fiber->next_idle;
        return fiber;
    }
    char* stack = (char*)mmap(nullptr, fiber_guard_bytes + fiber_stack_bytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    Fiber* fiber = (Fiber*)allocate_zeros(w, sizeof(Fiber));
    if (stack == MAP_FAILED) fail(out_of_resources, "needs more stacks than the host has");
    mprotect(stack, fiber_guard_bytes, PROT_NONE);
    fiber->stack = stack + fiber_guard_bytes;
    fiber->fresh = true;
    fiber->next_made = w.made_fibers;
    return w.made_fibers = fiber;
}

// After a launch was cut short, every fiber starts afresh.
static void reset_fibers(Worker& w) {
    w.idle_fibers = nullptr;
    for (Fiber* fiber = w.made_fibers; fiber; fiber = fiber->next_made) {
        fiber->fresh = true;
        fiber->next_idle = w.idle_fibers;
        w.idle_fibers = fiber;
    }
}

static void switch_to(Worker& w, Fiber* fiber) {
    w.fiber = fiber;
    if (_setjmp(w.scheduler)) return;
    if (fiber->fresh) start_fiber(fiber);
    _longjmp(fiber->resume, 1);
}
