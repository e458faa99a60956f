// Runs kernels on native threads, so that a long one never blocks Python and a faulty one never kills it.
//
// This file is the whole executor, with the headers beside it. Workers are kept for reuse, and never touch
// Python's own memory. `pool_lock` guards the idle ones and the signal handlers, and is a leaf.

#include <sched.h>

#include "heap.h"
#include "printing.h"
#include "scheduler.h"

namespace {

constexpr size_t signal_stack_bytes = 128 << 10;
constexpr u64 spin_nanoseconds = 30000;  // about what sleeping and being woken costs
constexpr int fault_signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP};

struct Progress {  // _Progress in native.py
    Worker* worker;
    Result result;
};

pthread_key_t worker_key;  // unlike thread_local, safe to read in any thread's signal handler
pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER;
Worker* idle_workers;
struct sigaction earlier_handlers[NSIG];
volatile sig_atomic_t passed_on;

// Kernels spin on the clock, and their threads must do so side by side.
u64 read_nanoseconds() {
    sleep_for(0);
    return now();
}

u64 read_cycles() { return u64((unsigned __int128)read_nanoseconds() * self->launch.clock_khz / 1000000); }

u64 find_grid_barrier() {
    self->lacked_grid_barrier = !self->launch.cooperative;
    return self->launch.cooperative ? u64(self->grid_barrier) : 0;
}

bool is_local(u64 address) { return address - u64(self->fiber->stack) < fiber_stack_bytes; }

// Cooperative groups trap when they find no barrier for the grid.
void trap() {
    if (!self->lacked_grid_barrier) fail(launch_failed, "");
    fail(launch_failed, "trapped, as it does if it synchronises a grid that is not cooperative");
}

const Services services = {
    arrive_at_barrier, join_collective, converge,     sleep_for, read_nanoseconds, read_cycles, find_grid_barrier,
    is_local,          heap_allocate,   heap_release, print,     fail_assertion,   trap,        fail,
};

// Faults and cancellation both arrive as signals.

void on_signal(int number, siginfo_t* info, void* context) {
    Worker* w = (Worker*)pthread_getspecific(worker_key);
    if (w && w->running) {
        if (w->cancelled) fail(launch_failed, "");
        if (info->si_code <= 0) return;  // a cancellation that came too late for an earlier launch
        if (number == SIGILL || number == SIGTRAP) fail(misaligned_address, "used a misaligned address");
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
        const u64 start_time = now();
        if (_setjmp(self->escape)) reset_fibers(*self);
        else run_grid(*self, &services);
        free_blocks(*self);
        self->result.seconds = (now() - start_time) * 1e-9;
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
    Worker* w = (Worker*)aligned_alloc(alignof(Worker), sizeof(Worker));
    if (!w) return nullptr;
    memset(w, 0, sizeof(Worker));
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
