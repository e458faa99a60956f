// Integer and bit instructions that are more than one C++ operator.
#pragma once

#include "threads.h"

template <class T> constexpr u32 width = 8 * sizeof(T);
template <class T> constexpr bool is_signed = T(-1) < 0;
template <class T> constexpr T highest = T(~0ull >> (64 - width<T> + is_signed<T>));
template <class T> constexpr T lowest = T(~highest<T>);

template <class T> INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T greater(T a, T b) { return a > b ? a : b; }
INLINE u64 low_mask(u32 count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }

template <class To> INLINE To clamp(__int128 value) {
    return value < lowest<To> ? lowest<To> : value > highest<To> ? highest<To> : To(value);
}

template <class T> INLINE T shift_left(T a, u32 count) { return count < width<T> ? T(a << count) : 0; }

template <class T> INLINE T shift_right(T a, u32 count) {
    if (is_signed<T>) return a >> lesser(count, width<T> - 1);
    return count < width<T> ? a >> count : 0;
}

template <class T> INLINE T multiply_high(T a, T b) {
    if (sizeof(T) < 8) return u64(a) * u64(b) >> width<T> % 64;
    return u128(a) * u128(b) >> 64;
}

// The host traps where a GPU gives these answers.
template <class T> INLINE T divide(T a, T b) {
    return b == 0 ? T(-1) : is_signed<T> && b == T(-1) ? T(0 - a) : T(a / b);
}

template <class T> INLINE T modulo(T a, T b) { return b == 0 ? T(-1) : is_signed<T> && b == T(-1) ? 0 : T(a % b); }

template <class T> INLINE u32 leading_zeros(T a) { return a ? __builtin_clzll(a) - (64 - width<T>) : width<T>; }

template <class T> INLINE u32 find_top_bit(T a, bool as_shift) {
    const u64 bits = a < 0 ? ~a : a;
    if (!bits) return ~0u;
    const u32 position = 63 - __builtin_clzll(bits);
    return as_shift ? width<T> - 1 - position : position;
}

static inline u32 find_nth_bit(u32 mask, u32 base, s32 count) {
    if (!count) return base < 32 && mask >> base & 1 ? base : ~0u;
    for (const s32 step = count > 0 ? 1 : -1; base < 32; base += step)
        if (mask >> base & 1 && !(count -= step)) return base;
    return ~0u;
}

template <class T> INLINE T reverse_bits(T a) {
    u64 bits = __builtin_bswap64(a);
    bits = (bits & 0x0f0f0f0f0f0f0f0f) << 4 | (bits >> 4 & 0x0f0f0f0f0f0f0f0f);
    bits = (bits & 0x3333333333333333) << 2 | (bits >> 2 & 0x3333333333333333);
    bits = (bits & 0x5555555555555555) << 1 | (bits >> 1 & 0x5555555555555555);
    return bits >> (64 - width<T>);
}

// The forms for 32 bits read only the low byte of a field's start and length.
template <class T> constexpr u32 field_mask = sizeof(T) == 4 ? 255 : ~0u;

template <class T> INLINE T extract_field(T a, u32 start, u32 length) {
    start &= field_mask<T>, length &= field_mask<T>;
    const u64 mask = low_mask(length), field = u64(shift_right(a, start)) & mask;
    const bool negative = is_signed<T> && length && field >> (lesser(length, 64u) - 1) & 1;
    return negative ? field | ~mask : field;
}

template <class T> INLINE T insert_field(T field, T a, u32 start, u32 length) {
    start &= field_mask<T>, length &= field_mask<T>;
    const T mask = shift_left<T>(low_mask(length), start);
    return (a & ~mask) | (shift_left(field, start) & mask);
}

// Each nibble of `selector` picks one of eight bytes, or with its top bit that byte's sign.
INLINE u32 permute(u32 low, u32 high, u32 selector) {
    const u64 bytes = u64(high) << 32 | low;
    u32 result = 0;
#pragma GCC unroll 4
    for (u32 place = 0; place < 4; place++) {
        const u32 nibble = selector >> 4 * place;
        const s8 byte = bytes >> 8 * (nibble & 7);
        result |= u32(u8(nibble & 8 ? byte >> 7 : byte)) << 8 * place;
    }
    return result;
}

INLINE u32 truth_table(u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
#pragma GCC unroll 8
    for (u32 row = 0; row < 8; row++)
        if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}

// a + b + carry_in. `carry_out` may be the variable that `carry_in` came from.
template <class T> INLINE T add_with_carry(T a, T b, bool carry_in, bool& carry_out) {
    const u128 sum = u128(a) + b + carry_in;
    carry_out = sum >> width<T>;
    return sum;
}
