// Atomics and fences. They are real, because kernels of different streams can run at the same time.
#pragma once

namespace cudrv_sim {
// The compiler's alignment checks leave atomics out.
template <class T>
inline void check_alignment(T* address) {
    if (u64(address) % sizeof(T)) services().abort(misaligned_address, "used a misaligned address");
}

// A thread whose atomics keep changing nothing may be polling, and what it waits for needs a turn.
inline void note_no_change() {
    Builtins& state = *builtins();
    if (state.poller != thread_rank()) state.poller = thread_rank(), state.polls = 0;
    if (++state.polls % 256 == 0) services().sleep(0);
}

template <class T, class Update>
inline T update(T* address, Update next) {
    check_alignment(address);
    T old, wanted;
    __atomic_load(address, &old, __ATOMIC_RELAXED);
    do wanted = next(old);
    while (!__atomic_compare_exchange(address, &old, &wanted, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
    if (bits<u64>(old) == bits<u64>(wanted)) note_no_change();
    return old;
}
}  // namespace cudrv_sim

// Templates, so that a source's own overload (atomicMax on floats, say) takes precedence.
#define CUDRV_SIM_ATOMIC_IN_SCOPE(name, result) \
    template <class T> inline T name(T* address, cudrv_sim::Exactly<T> value) { \
        return cudrv_sim::update(address, [&](T old) -> T { return result; }); \
    }
#define CUDRV_SIM_ATOMIC(name, result) \
    CUDRV_SIM_ATOMIC_IN_SCOPE(name, result) \
    CUDRV_SIM_ATOMIC_IN_SCOPE(name##_block, result) \
    CUDRV_SIM_ATOMIC_IN_SCOPE(name##_system, result)

CUDRV_SIM_ATOMIC(atomicAdd, old + value)
CUDRV_SIM_ATOMIC(atomicSub, old - value)
CUDRV_SIM_ATOMIC(atomicExch, value)
CUDRV_SIM_ATOMIC(atomicMin, value < old ? value : old)
CUDRV_SIM_ATOMIC(atomicMax, value > old ? value : old)
CUDRV_SIM_ATOMIC(atomicAnd, old & value)
CUDRV_SIM_ATOMIC(atomicOr, old | value)
CUDRV_SIM_ATOMIC(atomicXor, old ^ value)
CUDRV_SIM_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
CUDRV_SIM_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)

// A failed swap lets other threads run, since it may be spinning on a lock that one of them holds.
#define CUDRV_SIM_COMPARE_AND_SWAP(name) \
    template <class T> inline T name(T* address, cudrv_sim::Exactly<T> expected, cudrv_sim::Exactly<T> value) { \
        cudrv_sim::check_alignment(address); \
        if (!__atomic_compare_exchange(address, &expected, &value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) \
            cudrv_sim::services().sleep(0); \
        else if (cudrv_sim::bits<cudrv_sim::u64>(expected) == cudrv_sim::bits<cudrv_sim::u64>(value)) \
            cudrv_sim::note_no_change(); \
        return expected; \
    }
CUDRV_SIM_COMPARE_AND_SWAP(atomicCAS)
CUDRV_SIM_COMPARE_AND_SWAP(atomicCAS_block)
CUDRV_SIM_COMPARE_AND_SWAP(atomicCAS_system)

inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_block() { __atomic_signal_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_system() { __threadfence(); }
