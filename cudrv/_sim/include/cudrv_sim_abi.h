// What a compiled module and the executor know of each other.
#pragma once

struct uint3 {
    unsigned x, y, z;
};

namespace cudrv_sim {

using u64 = unsigned long long;

// Calls from a kernel's thread into the executor. Those that wait run other threads meanwhile.
struct Services {
    // Waits for the block. Returns how many threads passed a true predicate, and sets how many came.
    unsigned (*sync_block)(bool predicate, unsigned* arrived);
    void (*sync_grid)();
    // Waits for the lanes of `mask`, or with a non-zero `site` for those that happen to reach that site.
    // Fills `values` by lane, and returns the lanes that took part.
    unsigned (*exchange)(unsigned mask, int site, u64 value, u64* values);
    void (*sleep)(u64 nanoseconds);
    u64 (*clock)();
    int (*print)(const char* format, __builtin_va_list arguments);
    void (*abort)(int status, const char* message);
};

// How far a block has got in starting its threads. When one has to wait, the next fiber takes its turn.
struct Cursor {
    const char* parameters;
    uint3 next;  // x may be one past its row's end
    unsigned turn;
    bool finished;
};

// One per module and native thread.
struct Builtins {
    uint3 thread, block, block_size, grid_size;
    bool cooperative;
    const Services* services;
    unsigned poller, polls;  // the last thread whose atomics changed nothing, and how many of them did
};

enum Status {
    illegal_address = 700,
    out_of_resources = 701,
    assertion_failed = 710,
    misaligned_address = 716,
    launch_failed = 719,
};

}  // namespace cudrv_sim
