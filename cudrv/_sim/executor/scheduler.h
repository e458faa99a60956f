// Decides which of a kernel's threads runs next.
//
// Each thread runs until it must wait. A block then goes in rounds: find the threads whose wait is over, and run
// them in order of rank. No thread is resumed until all of its block's have started, so from then on a thread
// that is not suspended has exited. Those count as present wherever threads wait for each other, as on a GPU.
#pragma once

#include <string.h>

#include "fibers.h"

constexpr u8 garbage = 0xCD;
constexpr u32 canary_bytes = 4096;  // after shared memory, for the writes through generic addresses
// How many rounds lanes wait for the rest of their warp to catch up, and blocks to be the only resident ones.
// What is being waited for after so long is probably waiting for them.
constexpr u32 patience = 256;

static Fiber& suspend(Waiting reason) {
    Worker& w = *self;
    Fiber& fiber = *w.fiber;
    Block& block = *w.block;
    const u32 rank = block.cursor.running;
    if (block.cursor.started <= rank) block.cursor.started = rank + 1;
    fiber.waiting = reason;
    block.threads[rank] = &fiber;
    block.suspended++;
    switch_to_scheduler(w);
    return fiber;
}

static u32 arrive_at_barrier(u32 index, u32 count, bool waits, bool predicate) {
    if (index >= barriers_per_block || count % 32)
        fail(illegal_instruction, "used a barrier above 15, or a count of threads that is no multiple of 32");
    Fiber& fiber = *self->fiber;
    fiber.key = index, fiber.expected = count, fiber.waits = waits, fiber.predicate = predicate;
    return suspend(Waiting::barrier).answer;
}

static u32 join_collective(u32 mask, Combine combine, void* own) {
    Fiber& fiber = *self->fiber;
    fiber.key = mask, fiber.combine = combine, fiber.own = own;
    return suspend(Waiting::collective).answer;
}

static u32 converge(u32 place) {
    Fiber& fiber = *self->fiber;
    fiber.key = place, fiber.passed_over = 0;
    return suspend(Waiting::convergence).answer;
}

static void sleep_for(u64 nanoseconds) {
    self->fiber->wake_time = nanoseconds ? now() + nanoseconds : 0;
    suspend(Waiting::time);
}

struct Warp {
    Fiber** lanes;
    u32 width;

    void release(u32 group) const {
        for (u32 lane = 0; lane < width; lane++)
            if (group >> lane & 1) lanes[lane]->answer = group, lanes[lane]->waiting = Waiting::nothing;
    }

    bool release_collective(u32 first) const {
        const Fiber& leader = *lanes[first];
        void* owns[32] = {};
        u32 group = 0;
        for (u32 lane = 0; lane < width; lane++) {
            const Fiber* other = lanes[lane];
            if (!other || !(leader.key >> lane & 1 || lane == first)) continue;
            if (other->waiting != Waiting::collective || other->key != leader.key || other->combine != leader.combine)
                return false;
            group |= 1u << lane;
            owns[lane] = other->own;
        }
        if (leader.combine) leader.combine(owns);
        release(group);
        return true;
    }

    // The lanes that are earliest in the code go first, which lets diverged ones meet again as they do on a GPU.
    void release_converged(bool others_are_moving) const {
        const Fiber* chosen = nullptr;
        for (u32 lane = 0; lane < width; lane++) {
            Fiber* fiber = lanes[lane];
            if (!fiber || fiber->waiting != Waiting::convergence) continue;
            fiber->passed_over++;
            if (chosen && chosen->passed_over > patience) continue;
            if (fiber->passed_over > patience || !chosen || fiber->key < chosen->key) chosen = fiber;
        }
        if (others_are_moving && chosen->passed_over <= patience) return;
        u32 group = 0;
        for (u32 lane = 0; lane < width; lane++)
            if (lanes[lane] && lanes[lane]->waiting == Waiting::convergence && lanes[lane]->key == chosen->key)
                group |= 1u << lane;
        release(group);
    }
};

static void open_barrier(Block& block, u32 index) {
    for (u32 rank = 0; rank < block.cursor.threads; rank++) {
        Fiber* fiber = block.threads[rank];
        if (fiber && fiber->waiting == Waiting::other_warps && fiber->key == index)
            fiber->answer = block.barriers[index].votes, fiber->waiting = Waiting::nothing;
    }
    block.barriers[index] = {};
}

// A barrier counts whole warps, each once all of its lanes are there.
static void count_at_barrier(Block& block, Warp warp, const Fiber& leader) {
    Barrier& barrier = block.barriers[leader.key];
    barrier.warps++;
    barrier.expected = leader.expected;
    for (u32 lane = 0; lane < warp.width; lane++) {
        if (Fiber* fiber = warp.lanes[lane]) {
            barrier.votes += fiber->predicate;
            fiber->waiting = fiber->waits ? Waiting::other_warps : Waiting::nothing;
        }
    }
    if (barrier.expected && 32 * barrier.warps >= barrier.expected) open_barrier(block, leader.key);
}

// Marks the threads whose wait is over. Returns whether any thread may be polling memory.
static bool release_threads(Block& block) {
    bool polling = false;
    u32 live_warps = 0;
    for (u32 base = 0; base < block.cursor.threads; base += 32) {
        const u32 rest = block.cursor.threads - base;
        const Warp warp = {block.threads + base, rest < 32 ? rest : 32};
        const Fiber* leader = nullptr;
        bool at_barrier = true, moving = false, converging = false;
        for (u32 lane = 0; lane < warp.width; lane++) {
            const Fiber* fiber = warp.lanes[lane];
            if (!fiber) continue;
            if (!leader) leader = fiber;
            at_barrier &= fiber->waiting == Waiting::barrier && fiber->key == leader->key;
            converging |= fiber->waiting == Waiting::convergence;
            polling |= fiber->waiting == Waiting::time;
            if (fiber->waiting == Waiting::collective) moving |= warp.release_collective(lane);
        }
        if (!leader) continue;
        live_warps++;
        if (at_barrier) count_at_barrier(block, warp, *leader);
        if (converging) warp.release_converged(moving);
        polling |= converging;
    }
    for (u32 index = 0; index < barriers_per_block; index++)
        if (block.barriers[index].warps >= live_warps && !block.barriers[index].expected) open_barrier(block, index);
    return polling;
}

// Runs a block until it ends, or until it may be waiting for another one. Returns whether any thread ran.
static bool run_block(Worker& w, Block& block) {
    w.block = &block;
    bool ran = block.cursor.started < block.cursor.threads;
    while (block.cursor.started < block.cursor.threads) switch_to(w, take_fiber(w));
    for (bool polling = false; block.suspended && !polling;) {
        polling = release_threads(block);
        bool moved = false;
        u64 time = 0;
        for (u32 rank = 0; rank < block.cursor.threads; rank++) {
            Fiber* fiber = block.threads[rank];
            if (!fiber) continue;
            if (fiber->waiting == Waiting::time) {
                if (fiber->wake_time && fiber->wake_time > (time = time ? time : now())) {
                    if (fiber->wake_time < w.wake_time) w.wake_time = fiber->wake_time;
                    continue;
                }
            } else if (fiber->waiting != Waiting::nothing) {
                continue;
            }
            block.threads[rank] = nullptr;
            block.suspended--;
            block.cursor.running = rank;
            ran = moved = true;
            switch_to(w, fiber);
        }
        if (!moved && !polling) fail(launch_failed, "deadlocks: its threads wait at different barriers");
    }
    return ran;
}

static Block* make_block(Worker& w, const Services* services) {
    const Launch& launch = w.launch;
    const u32 threads = launch.block.x * launch.block.y * launch.block.z;
    const u32 shared_end = (launch.dynamic_start + launch.dynamic_bytes + 127) / 128 * 128, alignment = 1024;
    const size_t head = sizeof(Block) + threads * sizeof(Fiber*);
    Block* block = (Block*)allocate_zeros(w, head + alignment + shared_end + canary_bytes);
    block->next_made = w.made_blocks;
    w.made_blocks = block;
    block->threads = (Fiber**)(block + 1);
    u8* shared = (u8*)((u64(block) + head + alignment - 1) / alignment * alignment);
    memset(shared, garbage, shared_end + canary_bytes);
    block->cursor.view = {services, w.parameters, shared, shared_end, launch.dynamic_start, launch.dynamic_bytes, 0,
                          launch.multiprocessors, {}, launch.block, launch.grid};
    block->cursor.indexes = w.indexes;
    block->cursor.threads = threads;
    return block;
}

static void free_blocks(Worker& w) {
    while (Block* block = w.made_blocks) {
        w.made_blocks = block->next_made;
        free(block);
    }
    w.block = nullptr;
}

static void check_canaries(Worker& w) {
    for (Block* block = w.made_blocks; block; block = block->next_made) {
        const u8* canary = block->cursor.view.shared + block->cursor.view.shared_end;
        if (*canary == garbage && !memcmp(canary, canary + 1, canary_bytes - 1)) continue;
        w.block = nullptr;
        fail(illegal_address, "wrote past the end of its static and dynamic shared memory");
    }
}

static bool step(Triple& index, Triple size) {
    if (++index.x < size.x) return true;
    index.x = 0;
    if (++index.y < size.y) return true;
    index.y = 0;
    return ++index.z < size.z;
}

// Blocks run one after another. While the resident ones only poll, their number doubles from time to time, up to
// what the device could hold. A cooperative launch is resident from the start.
static void run_grid(Worker& w, const Services* services) {
    const Launch& launch = w.launch;
    Triple next = {}, *index = w.indexes;
    do *index++ = next;
    while (step(next, launch.block));
    w.grid_barrier[1] = 0;
    w.lacked_grid_barrier = w.lacked_heap = false;
    w.running = true;
    if (w.cancelled) fail(launch_failed, "");

    Block *resident = nullptr, **last = &resident, *spare = nullptr;
    u32 count = 0, begun = 0, stalled = 0;
    next = {};
    for (bool more = true; more || resident;) {
        u32 wanted = launch.cooperative ? ~0u : 1;
        if (++stalled > patience) wanted = 2 * count < launch.resident_blocks ? 2 * count : launch.resident_blocks;
        for (; more && count < wanted; more = step(next, launch.grid), count++, stalled = 0) {
            Block* block = spare ? spare : make_block(w, services);
            spare = block->next;
            block->next = nullptr;
            block->cursor.view.index = next;
            block->cursor.view.multiprocessor = begun++ % launch.multiprocessors;
            block->cursor.started = 0;
            memset(block->barriers, 0, sizeof block->barriers);
            *last = block;
            last = &block->next;
        }
        bool ran = false;
        w.wake_time = ~0ull;
        for (last = &resident; Block* block = *last;) {
            ran |= run_block(w, *block);
            if (block->suspended) {
                last = &block->next;
                continue;
            }
            *last = block->next;
            block->next = spare;
            spare = block;
            count--, stalled = 0;
        }
        if (!ran) {
            const timespec wake = to_timespec(w.wake_time);
            clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &wake, nullptr);
        }
    }
    check_canaries(w);
    w.running = false;
}
