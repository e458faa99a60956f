// What a translated module and the executor know of each other.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using s8 = signed char;
using s16 = short;
using s32 = int;
using s64 = long long;
using f32 = float;
using f64 = double;

struct Triple {
    u32 x, y, z;
};

// Does the work of a warp-wide instruction, once for all its lanes. `lanes` holds what each passed, or null.
using Combine = void (*)(void* const* lanes);

// Calls from a kernel's thread into the executor. Every way in which threads wait for each other is here.
struct Services {
    // Arrives at one of the block's barriers, which expects `count` threads, or with 0 all that are alive.
    // Returns how many of them passed a true predicate.
    u32 (*barrier)(u32 index, u32 count, bool waits, bool predicate);
    // Waits until the lanes of `mask` have made the same call. Returns those that took part.
    u32 (*collective)(u32 mask, Combine combine, void* own);
    // Waits for whichever lanes of the warp are on their way to the same place in the code, and returns them.
    u32 (*converge)(u32 place);
    // Lets other threads run, for at least this long.
    void (*sleep)(u64 nanoseconds);
    u64 (*nanoseconds)();
    u64 (*cycles)();
    u64 (*grid_barrier)();  // its address; 0 unless the launch is cooperative
    bool (*is_local)(u64 address);
    u64 (*allocate)(u64 size);
    void (*release)(u64 address);
    s32 (*print)(u64 format, u64 arguments);
    void (*fail_assertion)(u64 condition, u64 file, u32 line, u64 function);
    void (*trap)();
    void (*fail)(int status, const char* message);
};

// What all the threads of a block see alike.
struct BlockView {
    const Services* services;
    const u8* parameters;
    u8* shared;  // addresses in the shared space are offsets from here
    u32 shared_end, dynamic_start, dynamic_bytes, multiprocessor, multiprocessors;
    Triple index, size, grid_size;
};

// A block's threads are started in order of rank, by a loop. When one has to wait, a new loop takes over.
struct Cursor {
    BlockView view;
    const Triple* indexes;  // by rank
    u32 threads;
    u32 started;           // up to date only while no loop runs
    volatile u32 running;  // the rank of the thread that runs now
};

enum Status {
    illegal_address = 700,
    out_of_resources = 701,
    assertion_failed = 710,
    illegal_instruction = 715,
    misaligned_address = 716,
    invalid_program_counter = 718,
    launch_failed = 719,
};
