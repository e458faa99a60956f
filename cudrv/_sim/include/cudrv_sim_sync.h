// Block barriers, and the shuffles, votes and reductions of a warp.
#pragma once

inline int __syncthreads_count(int predicate) {
    unsigned arrived;
    return cudrv_sim::services().sync_block(predicate, &arrived);
}
inline int __syncthreads_and(int predicate) {
    unsigned arrived;
    const unsigned votes = cudrv_sim::services().sync_block(predicate, &arrived);
    return votes == arrived;
}
inline int __syncthreads_or(int predicate) { return __syncthreads_count(predicate) != 0; }
inline void __syncthreads() { __syncthreads_count(0); }

namespace cudrv_sim {

inline int lane() { return thread_rank() % 32; }

// One value from each lane that takes part.
template <class T>
struct Exchange {
    static_assert(sizeof(T) <= sizeof(u64), "a warp exchanges at most 8 bytes");
    u64 values[32];
    unsigned lanes;

    Exchange(unsigned mask, T value, int site = 0)
        : lanes(services().exchange(mask, site, bits<u64>(value), values)) {}
    T from(int source) const { return bits<T>(values[source]); }

    unsigned equal_to(T value) const {
        unsigned matches = 0;
        for (int i = 0; i < 32; i++) matches |= unsigned(values[i] == bits<u64>(value)) << i;
        return matches & lanes;
    }

    template <class Combine>
    T reduce(Combine combine) const {
        T result = from(__builtin_ctz(lanes));
        for (unsigned rest = lanes & (lanes - 1); rest; rest &= rest - 1)
            result = combine(result, from(__builtin_ctz(rest)));
        return result;
    }
};

// A lane whose source lies outside its own `width` lanes keeps its value.
template <class T>
inline T shuffle(unsigned mask, T value, long long offset, int width) {
    const int first = lane() & -width;
    return Exchange<T>(mask, value).from(offset >= 0 && offset < width ? first + offset : lane());
}

}  // namespace cudrv_sim

inline void __syncwarp(unsigned mask = ~0u) { cudrv_sim::Exchange<int>(mask, 0); }
inline unsigned __activemask(int site = __builtin_LINE()) { return cudrv_sim::Exchange<int>(~0u, 0, site).lanes; }

inline unsigned __ballot_sync(unsigned mask, int predicate) {
    return cudrv_sim::Exchange<bool>(mask, predicate).equal_to(true);
}
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return !__any_sync(mask, !predicate); }
inline int __uni_sync(unsigned mask, int predicate) {
    const cudrv_sim::Exchange<bool> votes(mask, predicate);
    return votes.equal_to(predicate) == votes.lanes;
}

template <class T>
inline T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return cudrv_sim::shuffle(mask, value, source & (width - 1), width);
}
template <class T>
inline T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    return cudrv_sim::shuffle(mask, value, cudrv_sim::lane() % width - int(delta & 31), width);
}
template <class T>
inline T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    return cudrv_sim::shuffle(mask, value, cudrv_sim::lane() % width + int(delta & 31), width);
}
template <class T>
inline T __shfl_xor_sync(unsigned mask, T value, int flipped, int width = 32) {
    const int lane = cudrv_sim::lane(), source = (lane ^ flipped) & 31;  // earlier groups can be read
    return cudrv_sim::Exchange<T>(mask, value).from(source < (lane & -width) + width ? source : lane);
}

template <class T>
inline unsigned __match_any_sync(unsigned mask, T value) {
    return cudrv_sim::Exchange<T>(mask, value).equal_to(value);
}
template <class T>
inline unsigned __match_all_sync(unsigned mask, T value, int* same) {
    const cudrv_sim::Exchange<T> all(mask, value);
    *same = all.equal_to(value) == all.lanes;
    return *same ? mask : 0;
}

#define CUDRV_SIM_REDUCTION(name, Type, result) \
    template <class T> inline auto name(unsigned mask, T value) { \
        using Word = Type; \
        return cudrv_sim::Exchange<Word>(mask, value).reduce([](Word a, Word b) { return result; }); \
    }
CUDRV_SIM_REDUCTION(__reduce_add_sync, decltype(+value), a + b)
CUDRV_SIM_REDUCTION(__reduce_min_sync, decltype(+value), min(a, b))
CUDRV_SIM_REDUCTION(__reduce_max_sync, decltype(+value), max(a, b))
CUDRV_SIM_REDUCTION(__reduce_and_sync, unsigned, a & b)
CUDRV_SIM_REDUCTION(__reduce_or_sync, unsigned, a | b)
CUDRV_SIM_REDUCTION(__reduce_xor_sync, unsigned, a ^ b)
