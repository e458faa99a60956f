// Instructions that the lanes of a warp run together. Lanes that have exited take no part, and count as zero.
#pragma once

#include "integers.h"

struct Lane {
    u64 value;
    u32 source, result;
};

#define EACH_LANE(Type, lane) \
    for (u32 index = 0; index < 32; index++) \
        if (Type* lane = (Type*)lanes[index])

INLINE void sync_warp(Thread& t, u32 mask) { t.block.services->collective(mask, nullptr, &mask); }

static inline void combine_shuffle(void* const* lanes) {
    EACH_LANE(Lane, lane) lane->result = lanes[lane->source] ? ((Lane*)lanes[lane->source])->value : 0;
}

enum Shuffle { shuffle_up, shuffle_down, shuffle_bfly, shuffle_idx };

// `limits` holds the last lane that may be read, and above it a mask that splits the warp into segments.
INLINE u32 shuffle(Thread& t, Shuffle mode, u32 value, u32 operand, u32 limits, u32 mask, bool& in_range) {
    const s32 own = t.rank % 32, step = operand % 32, segment = limits >> 8 & 31;
    const s32 first = own & segment, bound = first | (limits & 31 & ~segment);
    const s32 source = mode == shuffle_up     ? own - step
                       : mode == shuffle_down ? own + step
                       : mode == shuffle_bfly ? own ^ step
                                              : first | (step & ~segment);
    in_range = mode == shuffle_up ? source >= bound : source <= bound;
    Lane lane = {value, u32(in_range ? source : own), 0};
    t.block.services->collective(mask, combine_shuffle, &lane);
    return lane.result;
}

static inline void combine_ballot(void* const* lanes) {
    u32 votes = 0;
    EACH_LANE(Lane, lane) votes |= lane->value << index;
    EACH_LANE(Lane, lane) lane->result = votes;
}

static inline void combine_match(void* const* lanes) {
    EACH_LANE(Lane, lane) EACH_LANE(Lane, other) lane->result |= u32(other->value == lane->value) << index;
}

template <u32 operation(u32, u32)> static void combine_reduction(void* const* lanes) {
    u32 total = 0, count = 0;
    EACH_LANE(Lane, lane) total = count++ ? operation(total, lane->value) : lane->value;
    EACH_LANE(Lane, lane) lane->result = total;
}

static inline u32 reduce_add(u32 a, u32 b) { return a + b; }
static inline u32 reduce_and(u32 a, u32 b) { return a & b; }
static inline u32 reduce_or(u32 a, u32 b) { return a | b; }
static inline u32 reduce_xor(u32 a, u32 b) { return a ^ b; }
template <class T> static u32 reduce_min(u32 a, u32 b) { return lesser<T>(a, b); }
template <class T> static u32 reduce_max(u32 a, u32 b) { return greater<T>(a, b); }

// Sets `group` to the lanes that took part.
INLINE u32 across_warp(Thread& t, Combine combine, u64 value, u32 mask, u32& group) {
    Lane lane = {value, 0, 0};
    group = t.block.services->collective(mask, combine, &lane);
    return lane.result;
}
