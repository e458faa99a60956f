// Runs kernels on native threads, so that a long one never blocks Python and a faulty one never kills it.
//
// A worker runs one launch at a time, block after block. A block's threads run as a plain loop on one
// fiber. A thread that has to wait keeps that fiber, and the loop carries on in a new one, so only kernels
// that synchronise pay for it. `__shared__` variables are the module's thread-local storage; the blocks of
// a cooperative launch take turns in it.
//
// Workers and their fibers are kept for reuse. A worker never touches Python's own memory.

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include "cudrv_sim_abi.h"

namespace {

using namespace cudrv_sim;

constexpr size_t fiber_stack_bytes = 640 << 10;  // a GPU thread has at most 512 KiB
constexpr size_t fiber_guard_bytes = 64 << 10;
constexpr size_t signal_stack_bytes = 128 << 10;
constexpr size_t max_parameter_bytes = 32768;
constexpr size_t canary_bytes = 4096;  // toolchain.py leaves this much room after dynamic shared memory
constexpr unsigned char garbage = 0xCD;
constexpr u64 spin_nanoseconds = 30000;  // about what sleeping and being woken costs
constexpr int fault_signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};

enum Flags { has_dynamic_shared = 1, cooperative = 2 };

struct Launch {  // LAUNCH in native.py; the parameters follow it
    void (*entry)(Cursor*);
    Builtins* (*builtins)();
    unsigned anchor, static_end;
    uint3 grid, block;
    unsigned dynamic_bytes, flags, clock_khz;
};

struct Result {
    double seconds;
    int finished, status;
    char message[200];
};

enum class Waiting { nothing, block, warp, grid, time };

struct Fiber {
    jmp_buf resume;
    Fiber* next_idle;
    Fiber* next_made;
    char* stack;
    bool fresh;  // has nothing to resume
    // Of the thread that waits on it:
    Waiting waiting;
    unsigned mask;
    int site;
    u64 value;
    u64* values;
    unsigned answer, arrived;
};

struct Block {
    Cursor cursor;
    uint3 index;
    unsigned suspended;
    Fiber** threads;  // by linear index; null unless suspended
    char* saved_shared;
};

struct Worker {
    pthread_t thread;
    sem_t begin, end;
    Worker* next_idle;
    Launch launch;
    char parameters[max_parameter_bytes];
    Result result;
    volatile sig_atomic_t running, cancelled;
    jmp_buf escape, scheduler;
    Fiber *idle_fibers, *made_fibers, *fiber;
    Block* block;
    Builtins* builtins;
    char* shared;
    size_t shared_bytes;
    unsigned block_threads;
    u64 start_time;
    u64 wake_time;  // of the first sleeper
    void* scratch;
};

struct Progress {  // _Progress in native.py
    Worker* worker;
    Result result;
};

pthread_key_t worker_key;  // unlike thread_local, safe to read in any thread's signal handler
thread_local Worker* self;
pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER;
Worker* idle_workers;
struct sigaction earlier_handlers[NSIG];
volatile sig_atomic_t passed_on;

u64 now(clockid_t clock = CLOCK_MONOTONIC) {
    timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

timespec to_timespec(u64 nanoseconds) {
    return {time_t(nanoseconds / 1000000000), long(nanoseconds % 1000000000)};
}

[[noreturn]] void fail(int status, const char* message) {
    Worker& w = *self;
    w.running = false;
    w.result.status = status;
    if (*message) {
        const uint3 b = w.builtins->block, t = w.builtins->thread;
        snprintf(w.result.message, sizeof w.result.message, "%s, in block (%u, %u, %u), thread (%u, %u, %u)",
                 message, b.x, b.y, b.z, t.x, t.y, t.z);
    }
    _longjmp(w.escape, 1);
}

// Fibers. swapcontext makes a system call at every switch, so contexts only start one.

void switch_to_scheduler() {
    if (!_setjmp(self->fiber->resume)) _longjmp(self->scheduler, 1);
}

void fiber_main() {
    Worker& w = *self;
    for (;;) {
        w.launch.entry(&w.block->cursor);
        w.fiber->next_idle = w.idle_fibers;
        w.idle_fibers = w.fiber;
        switch_to_scheduler();
    }
}

__attribute__((noinline)) void start_fiber(Fiber* fiber) {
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

Fiber* take_fiber(Worker& w) {
    if (Fiber* fiber = w.idle_fibers) {
        w.idle_fibers = fiber->next_idle;
        return fiber;
    }
    char* stack = (char*)mmap(nullptr, fiber_guard_bytes + fiber_stack_bytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    Fiber* fiber = (Fiber*)calloc(1, sizeof(Fiber));
    if (stack == MAP_FAILED || !fiber) fail(out_of_resources, "needs more stacks than the host has");
    mprotect(stack, fiber_guard_bytes, PROT_NONE);
    fiber->stack = stack + fiber_guard_bytes;
    fiber->fresh = true;
    fiber->next_made = w.made_fibers;
    return w.made_fibers = fiber;
}

// After a launch was cut short, every fiber starts afresh.
void reset_fibers(Worker& w) {
    w.idle_fibers = nullptr;
    for (Fiber* fiber = w.made_fibers; fiber; fiber = fiber->next_made) {
        fiber->fresh = true;
        fiber->next_idle = w.idle_fibers;
        w.idle_fibers = fiber;
    }
}

void switch_to(Worker& w, Fiber* fiber) {
    w.fiber = fiber;
    if (_setjmp(w.scheduler)) return;
    if (self->fiber->fresh) start_fiber(self->fiber);
    _longjmp(self->fiber->resume, 1);
}

// What kernels call.

Fiber& suspend(Waiting reason) {
    Worker& w = *self;
    Fiber& fiber = *w.fiber;
    const uint3 thread = w.builtins->thread, size = w.launch.block;
    fiber.waiting = reason;
    if (Cursor& cursor = w.block->cursor; !cursor.finished) {  // no thread resumes before all have started
        cursor.next = {thread.x + 1, thread.y, thread.z};
        cursor.turn++;
    }
    w.block->threads[(thread.z * size.y + thread.y) * size.x + thread.x] = &fiber;
    w.block->suspended++;
    switch_to_scheduler();
    w.builtins->thread = thread;
    return fiber;
}

unsigned sync_block(bool predicate, unsigned* arrived) {
    self->fiber->value = predicate;
    const Fiber& fiber = suspend(Waiting::block);
    *arrived = fiber.arrived;
    return fiber.answer;
}

void sync_grid() {
    if (!(self->launch.flags & cooperative)) fail(launch_failed, "synchronises a grid that is not cooperative");
    suspend(Waiting::grid);
}

unsigned exchange(unsigned mask, int site, u64 value, u64* values) {
    Fiber& fiber = *self->fiber;
    fiber.mask = mask;
    fiber.site = site;
    fiber.value = value;
    fiber.values = values;
    return suspend(Waiting::warp).answer;
}

void sleep_for(u64 nanoseconds) {
    self->fiber->value = nanoseconds ? now() + nanoseconds : 0;
    suspend(Waiting::time);
}

// Kernels spin on the clock, and their threads must do so side by side.
u64 read_clock() {
    sleep_for(0);
    return u64((unsigned __int128)now() * self->launch.clock_khz / 1000000);
}

int count_arguments(const char* format) {
    int count = 0;
    while ((format = strchr(format, '%'))) {
        for (format++; *format && strchr("#+- .*0123456789hlzjtL", *format); format++) count += *format == '*';
        if (*format) count += *format++ != '%';
    }
    return count;
}

// Returns the number of arguments, as CUDA's does.
// Takes no stdio lock, since a fault or a cancellation may cut it short.
int print(const char* format, va_list arguments) {
    if (!format) return -1;
    char text[16384];
    const int wanted = vsnprintf(text, sizeof text, format, arguments);
    const int length = wanted < int(sizeof text) ? wanted : int(sizeof text) - 1;
    for (int done = 0; done < length;) {
        const ssize_t written = write(STDOUT_FILENO, text + done, length - done);
        if (written < 0) break;
        done += written;
    }
    return count_arguments(format);
}

void abort_launch(int status, const char* message) {
    if (status == assertion_failed && write(STDERR_FILENO, message, strlen(message))) message = "";
    fail(status, message);
}

const Services services = {sync_block, sync_grid, exchange, sleep_for, read_clock, print, abort_launch};

// The scheduler. Threads that have exited count as present at every barrier, as on a GPU.

bool release_lanes(Fiber** lanes, unsigned width, unsigned first) {
    const Fiber& leader = *lanes[first];
    unsigned group = 0;
    u64 values[32] = {};
    for (unsigned lane = 0; lane < width; lane++) {
        const Fiber* other = lanes[lane];
        if (!other || !((leader.mask >> lane & 1) || lane == first)) continue;
        if (other->waiting == Waiting::warp && other->mask == leader.mask && other->site == leader.site) {
            group |= 1u << lane;
            values[lane] = other->value;
        } else if (!leader.site) {
            return false;
        }
    }
    for (unsigned lane = 0; lane < width; lane++) {
        if (!(group >> lane & 1)) continue;
        memcpy(lanes[lane]->values, values, sizeof values);
        lanes[lane]->answer = group;
        lanes[lane]->waiting = Waiting::nothing;
    }
    return true;
}

// Marks the threads whose wait is over. Returns whether there are any, sleepers aside.
bool release_threads(Worker& w, Block& block) {
    bool released = false;
    unsigned at_barrier = 0, votes = 0;
    for (unsigned i = 0; i < w.block_threads; i++) {
        const Fiber* fiber = block.threads[i];
        if (!fiber) continue;
        if (fiber->waiting == Waiting::block) {
            at_barrier++;
            votes += fiber->value;
        } else if (fiber->waiting == Waiting::warp) {
            const unsigned base = i & ~31u, rest = w.block_threads - base;
            released |= release_lanes(block.threads + base, rest < 32 ? rest : 32, i - base);
        }
    }
    if (!at_barrier || at_barrier < block.suspended) return released;
    for (unsigned i = 0; i < w.block_threads; i++) {
        if (Fiber* fiber = block.threads[i]) {
            fiber->waiting = Waiting::nothing;
            fiber->answer = votes;
            fiber->arrived = at_barrier;
        }
    }
    return true;
}

// Runs a block until it ends or waits for the clock or the grid. Returns whether any thread ran.
bool run_block(Worker& w, Block& block) {
    w.block = &block;
    w.builtins->block = block.index;
    bool ran = !block.cursor.finished;
    while (!block.cursor.finished) switch_to(w, take_fiber(w));
    while (block.suspended) {
        const bool released = release_threads(w, block);
        u64 time = 0;
        for (unsigned i = 0; i < w.block_threads; i++) {
            Fiber* fiber = block.threads[i];
            if (!fiber) continue;
            if (fiber->waiting == Waiting::time) {
                if (fiber->value > (time = time ? time : now())) {
                    if (fiber->value < w.wake_time) w.wake_time = fiber->value;
                    continue;
                }
            } else if (fiber->waiting != Waiting::nothing) {
                continue;
            }
            block.threads[i] = nullptr;
            block.suspended--;
            ran = true;
            switch_to(w, fiber);
        }
        if (!released) break;
    }
    return ran;
}

bool release_grid(Worker& w, Block* blocks, unsigned count) {
    Fiber** threads = blocks[0].threads;  // those of all blocks lie end to end
    const unsigned total = count * w.block_threads;
    for (unsigned i = 0; i < total; i++)
        if (threads[i] && threads[i]->waiting != Waiting::grid) return false;
    for (unsigned i = 0; i < total; i++)
        if (threads[i]) threads[i]->waiting = Waiting::nothing;
    return true;
}

// Runs blocks that are resident together, to their end.
void run_resident(Worker& w, Block* blocks, unsigned count) {
    for (;;) {
        bool ran = false, unfinished = false;
        w.wake_time = ~0ull;
        for (Block* block = blocks; block < blocks + count; block++) {
            if (count > 1) {
                const Builtins builtins = *w.builtins;
                memcpy(w.shared, block->saved_shared, w.shared_bytes);
                *w.builtins = builtins;
            }
            ran |= run_block(w, *block);
            unfinished |= block->suspended != 0;
            if (count > 1) memcpy(block->saved_shared, w.shared, w.shared_bytes);
        }
        if (!unfinished) return;
        if (ran) continue;
        if (w.wake_time != ~0ull) {
            const timespec wake = to_timespec(w.wake_time);
            clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &wake, nullptr);
        } else if (!release_grid(w, blocks, count)) {
            fail(launch_failed, "deadlocks: its threads wait at different barriers");
        }
    }
}

void run_grid(Worker& w) {
    const Launch& launch = w.launch;
    const uint3 grid = launch.grid;
    const bool dynamic = launch.flags & has_dynamic_shared;
    const unsigned resident = launch.flags & cooperative ? grid.x * grid.y * grid.z : 1;
    w.block_threads = launch.block.x * launch.block.y * launch.block.z;
    w.shared = (char*)w.builtins - launch.anchor;
    w.shared_bytes = launch.static_end + (dynamic ? (launch.dynamic_bytes + 127) / 128 * 128 : 0);
    memset(w.shared, garbage, w.shared_bytes + (dynamic ? canary_bytes : 0));
    *w.builtins = {{}, {}, launch.block, grid, bool(launch.flags & cooperative), &services, 0, 0};

    const size_t saved_bytes = resident > 1 ? w.shared_bytes : 0;
    w.scratch = calloc(resident, sizeof(Block) + w.block_threads * sizeof(Fiber*) + saved_bytes);
    if (!w.scratch) fail(out_of_resources, "needs more memory than the host has");
    Block* blocks = (Block*)w.scratch;
    Fiber** threads = (Fiber**)(blocks + resident);
    char* saved = (char*)(threads + resident * w.block_threads);
    memset(saved, garbage, resident * saved_bytes);

    w.running = true;
    if (w.cancelled) fail(launch_failed, "");
    unsigned filled = 0;
    for (unsigned z = 0; z < grid.z; z++) {
        for (unsigned y = 0; y < grid.y; y++) {
            for (unsigned x = 0; x < grid.x; x++) {
                blocks[filled] = {{w.parameters, {}, 0, false}, {x, y, z}, 0,
                                  threads + filled * w.block_threads, saved + filled * saved_bytes};
                if (++filled < resident) continue;
                run_resident(w, blocks, resident);
                filled = 0;
            }
        }
    }
    for (size_t i = 0; dynamic && i < canary_bytes; i++)
        if ((unsigned char)w.shared[w.shared_bytes + i] != garbage)
            fail(illegal_address, "wrote past its dynamic shared memory; found at its end");
    w.running = false;
}

// Faults and cancellation both arrive as signals.

void on_signal(int number, siginfo_t* info, void* context) {
    Worker* w = (Worker*)pthread_getspecific(worker_key);
    if (w && w->running) {
        if (w->cancelled) fail(launch_failed, "");
        if (info->si_code <= 0) return;  // a cancellation that came too late for an earlier launch
        if (number == SIGFPE) fail(launch_failed, "divided an integer by zero, which the host cannot do");
        if (number == SIGILL || number == SIGTRAP)  // the compiler's two checks end in the same trap
            fail(misaligned_address, "used a misaligned address, or left a function without returning a value");
        char message[64];
        snprintf(message, sizeof message, "used the illegal address %#llx", (u64)info->si_addr);
        fail(illegal_address, message);
    }
    if (w && info->si_code == SI_TKILL) return;
    // Not ours. The earlier handler (faulthandler's, say) may pass it back, so the second time it is fatal.
    const struct sigaction& earlier = earlier_handlers[number];
    if (passed_on++ || earlier.sa_handler == SIG_DFL || earlier.sa_handler == SIG_IGN) {
        signal(number, SIG_DFL);
        raise(number);
    } else if (earlier.sa_flags & SA_SIGINFO) {
        earlier.sa_sigaction(number, info, context);
    } else {
        earlier.sa_handler(number);
    }
}

// faulthandler may have been switched on or off since the last launch.
void claim_signals() {
    struct sigaction current, ours = {};
    sigaction(SIGSEGV, nullptr, &current);
    if (current.sa_sigaction == on_signal) return;
    ours.sa_sigaction = on_signal;
    ours.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    for (int number : fault_signals) {
        sigaction(number, &ours, &current);
        if (current.sa_sigaction != on_signal) earlier_handlers[number] = current;
    }
}

// Workers.

bool take_quickly(sem_t* semaphore) {
    for (const u64 deadline = now() + spin_nanoseconds; sem_trywait(semaphore); sched_yield())
        if (now() > deadline) return false;
    return true;
}

void* worker_main(void* argument) {
    self = (Worker*)argument;
    pthread_setspecific(worker_key, self);
    stack_t signal_stack = {};
    signal_stack.ss_sp = malloc(signal_stack_bytes);
    signal_stack.ss_size = signal_stack_bytes;
    sigaltstack(&signal_stack, nullptr);
    sigset_t faults;
    sigemptyset(&faults);
    for (int number : fault_signals) sigaddset(&faults, number);
    pthread_sigmask(SIG_UNBLOCK, &faults, nullptr);
    for (;;) {
        if (!take_quickly(&self->begin))
            while (sem_wait(&self->begin)) continue;
        self->result = {};
        self->builtins = self->launch.builtins();
        self->start_time = now();
        if (_setjmp(self->escape)) reset_fibers(*self);
        else run_grid(*self);
        free(self->scratch);
        self->scratch = nullptr;
        self->result.seconds = (now() - self->start_time) * 1e-9;
        self->result.finished = true;
        sem_post(&self->end);
    }
}

// Call with the pool's lock.
Worker* take_worker() {
    if (Worker* w = idle_workers) {
        idle_workers = w->next_idle;
        return w;
    }
    Worker* w = (Worker*)calloc(1, sizeof(Worker));
    if (!w) return nullptr;
    sem_init(&w->begin, 0, 0);
    sem_init(&w->end, 0, 0);
    sigset_t blocked, earlier;  // Ctrl-C is for Python's threads, and a cancellation waits until it is set up
    sigfillset(&blocked);
    pthread_sigmask(SIG_SETMASK, &blocked, &earlier);
    const int error = pthread_create(&w->thread, nullptr, worker_main, w);
    pthread_sigmask(SIG_SETMASK, &earlier, nullptr);
    if (error) free(w);
    return error ? nullptr : w;
}

void collect(Progress* progress) {
    Worker* w = progress->worker;
    *progress = {nullptr, w->result};
    pthread_mutex_lock(&pool_lock);
    w->next_idle = idle_workers;
    idle_workers = w;
    pthread_mutex_unlock(&pool_lock);
}

__attribute__((constructor)) void initialize() {
    pthread_key_create(&worker_key, nullptr);
    pthread_atfork(nullptr, nullptr, [] {
        pthread_mutex_init(&pool_lock, nullptr);
        idle_workers = nullptr;
    });
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

// Starts the launch unless it has been started, and waits up to `timeout` seconds. True once it has ended.
EXPORT int cudrv_run(Progress* progress, const char* launch, int size, double timeout) {
    if (progress->result.finished) return true;
    if (!progress->worker) {
        pthread_mutex_lock(&pool_lock);
        claim_signals();
        Worker* w = take_worker();
        pthread_mutex_unlock(&pool_lock);
        if (!w) {
            progress->result = {0, true, launch_failed, "could not get a host thread"};
            return true;
        }
        memcpy(&w->launch, launch, sizeof(Launch));
        memcpy(w->parameters, launch + sizeof(Launch), size - sizeof(Launch));
        w->cancelled = false;
        progress->worker = w;
        sem_post(&w->begin);
    }
    if (!take_quickly(&progress->worker->end)) {
        const timespec deadline = to_timespec(now(CLOCK_REALTIME) + u64(timeout * 1e9));
        if (sem_timedwait(&progress->worker->end, &deadline)) return false;
    }
    collect(progress);
    return true;
}

EXPORT void cudrv_cancel(Progress* progress) {
    Worker* w = progress->worker;
    if (!w) return;
    pthread_mutex_lock(&pool_lock);
    claim_signals();
    pthread_mutex_unlock(&pool_lock);
    __atomic_store_n(&w->cancelled, true, __ATOMIC_SEQ_CST);
    if (sem_trywait(&w->end)) {
        pthread_kill(w->thread, SIGSEGV);
        while (sem_wait(&w->end)) continue;
    }
    collect(progress);
}
