// Floating-point instructions.
//
// The host does rounding to nearest in 32 and 64 bits. Every other result is first made as a double that
// rounds the same way as the exact one would, and `narrow` then rounds that once.
#pragma once

#include "integers.h"

enum Rounding { rn, rz, rm, rp };

// All single-precision arithmetic on a GPU gives the same NaN.
INLINE f32 canonical(f32 x) { return UNLIKELY(x != x) ? BITS(f32, 0x7fffffffu) : x; }

INLINE f32 flush(f32 x) { return BITS(u32, x) & 0x7f800000 ? x : BITS(f32, BITS(u32, x) & 0x80000000); }
INLINE u16 flush_half(u16 x) { return x & 0x7c00 ? x : x & 0x8000; }
template <class F> INLINE F saturate(F x) { return x > 0 ? (x < 1 ? x : 1) : 0; }
template <class F> INLINE F relu(F x) { return x <= 0 ? 0 : x; }

// A format has E bits of exponent and M of mantissa. The one with E = 4 has no infinity, and a single NaN.
template <int E, int M> static inline f32 widen(u32 bits) {
    if (E == 8) return BITS(f32, bits << (23 - M));
    const u32 sign = (bits >> (E + M) & 1) << 31, rest = bits & ((1u << (E + M)) - 1);
    const u32 top = E == 4 ? 0x7f : ((1u << E) - 1) << M;
    if (rest >= top) return BITS(f32, sign | 0x7f800000 | rest << (23 - M));
    const u32 bias = (1 << (E - 1)) - 1;
    if (rest >> M) return BITS(f32, sign | ((rest << (23 - M)) + ((127 - bias) << 23)));
    return f32(rest) * BITS(f32, sign | (128 - bias - M) << 23);
}

// With `finite`, what is too large becomes the largest finite number.
template <int E, int M> static inline u32 narrow(f64 x, Rounding mode, bool finite = false) {
    const u32 nan = (1u << (E + M)) - 1, infinity = ((1u << E) - 1) << M, largest = (E == 4 ? nan : infinity) - 1;
    if (x != x) return nan;
    const u64 bits = BITS(u64, x);
    const u32 sign = u32(bits >> 63) << (E + M);
    const int stored = bits >> 52 & 2047, exponent = stored - 1023 + (1 << (E - 1)) - 1;
    if (stored == 2047) return sign | (finite ? largest : infinity);
    const u64 significand = (bits & low_mask(52)) | u64(stored != 0) << 52;
    const int dropped = lesser(52 - M + greater(1 - exponent, 0), 63);
    const u64 rest = significand & low_mask(dropped), half = 1ull << (dropped - 1);
    // The significand's leading bit adds the last 1 to the exponent, and a carry out of it adds another.
    u64 kept = (significand >> dropped) + (u64(greater(exponent - 1, 0)) << M);
    const bool nearest = mode == rn, outward = mode == (sign ? rm : rp);
    kept += nearest ? rest + (kept & 1) > half : outward && rest;
    if (kept > largest) kept = !finite && (nearest || outward) ? infinity : largest;
    return sign | kept;
}

// Only from a double does a NaN keep its sign and what fits of its payload.
template <int E, int M> INLINE u32 narrow_double(f64 x, Rounding mode) {
    const u64 bits = BITS(u64, x), quiet_nan = low_mask(E + 1) << (M - 1);
    return x == x ? narrow<E, M>(x, mode) : bits >> 63 << (E + M) | quiet_nan | (bits & low_mask(52)) >> (52 - M);
}

// A GPU rounds to tf32 away from zero with integer instructions, which treat a NaN as they do an infinity.
INLINE u32 round_tf32_away(f32 x, bool finite) {
    const u32 bits = (BITS(u32, x) + (__builtin_isfinite(x) ? 0x1000 : 0)) & ~0x1fffu;
    return finite && !__builtin_isfinite(BITS(f32, bits)) ? bits - 0x2000 : bits;
}

// The same as narrow<8, 23>, but quick enough for expf, which rounds one step down.
INLINE f32 narrow_to_float(f64 x, Rounding mode) {
    const f32 nearest = x;
    const bool too_large = __builtin_fabs(nearest) > __builtin_fabs(x);
    const bool wrong = mode == rz ? too_large : mode == rm ? nearest > x : mode == rp && nearest < x;
    return BITS(f32, BITS(u32, nearest) + wrong - 2 * (wrong & too_large));
}

// a + b, with the last bit set where the sum is inexact. Rounding that to fewer bits is rounding the exact sum.
INLINE f64 sum_to_odd(f64 a, f64 b, Rounding mode) {
    const f64 sum = a + b, from_b = sum - a, error = (a - (sum - from_b)) + (b - from_b);
    if (sum == 0 && mode == rm) return BITS(f64, (BITS(u64, a) | BITS(u64, b)) & 1ull << 63);
    if (!__builtin_islessgreater(error, 0.0)) return sum;
    return BITS(f64, (BITS(u64, sum) - ((BITS(u64, error) ^ BITS(u64, sum)) >> 63)) | 1);
}

// A result is flushed to zero if it would be subnormal when rounded with all the bits of a normal number.
template <int E, int M> INLINE f64 flush_result(f64 x, Rounding mode) {
    const f64 least_normal = widen<E, M>(1 << M);
    if (!UNLIKELY(__builtin_fabs(x) < least_normal)) return x;
    return narrow<E, M>(2 * x, mode) % (1u << (E + M)) >> M < 2 ? 0 * x : x;
}

__attribute__((cold, noinline)) static inline f32 fma_near_least_normal(f32 a, f32 b, f32 c) {
    return flush_result<8, 23>(sum_to_odd(f64(a) * b, c, rn), rn);
}

// The host's answer will do, unless it may have been rounded up to the least normal number.
INLINE f32 fma_for_flushing(f32 a, f32 b, f32 c) {
    const f32 result = __builtin_fmaf(a, b, c);
    return UNLIKELY(__builtin_fabsf(result) == 0x1p-126f) ? fma_near_least_normal(a, b, c) : result;
}

// No wider type helps with doubles, so the host's rounding mode is switched for the one operation.
extern "C" int fesetround(int) noexcept;
#if defined(__x86_64__)
constexpr int host_rounding[] = {0, 0xc00, 0x400, 0x800};
#elif defined(__aarch64__)
constexpr int host_rounding[] = {0, 0xc00000, 0x800000, 0x400000};
#else
#include <fenv.h>
constexpr int host_rounding[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
#endif

enum Arithmetic { op_add, op_sub, op_mul, op_fma, op_div, op_sqrt };

static inline f64 directed(Arithmetic operation, Rounding mode, f64 x, f64 y = 0, f64 z = 0) {
    volatile f64 a = x, b = y, c = z, result;  // so that the compiler keeps the operation between the two calls
    fesetround(host_rounding[mode]);
    switch (operation) {
        case op_add: result = a + b; break;
        case op_sub: result = a - b; break;
        case op_mul: result = a * b; break;
        case op_fma: result = __builtin_fma(a, b, c); break;
        case op_div: result = a / b; break;
        case op_sqrt: result = __builtin_sqrt(a); break;
    }
    fesetround(host_rounding[rn]);
    return result;
}

// On doubles, a GPU makes a NaN quiet in place of changing its sign.
INLINE f64 unless_nan(f64 x, f64 result) { return x == x ? result : BITS(f64, BITS(u64, x) | 1ull << 51); }

// A number wins over a NaN, and -0 is less than +0.
template <class F> INLINE F minimum(F a, F b) {
    return a < b ? a : b < a || a != a ? b : b != b || __builtin_signbit(a) ? a : b;
}

template <class F> INLINE F maximum(F a, F b) {
    return a > b ? a : b > a || a != a ? b : b != b || !__builtin_signbit(a) ? a : b;
}

// `x` is a whole number already. `nan` is the answer for a NaN.
template <class T, class F> INLINE T to_integer(F x, T nan) {
    return x >= F(highest<T>) ? highest<T> : x > F(lowest<T>) ? T(x) : x == x ? lowest<T> : nan;
}

// The hardware multiplies by a reciprocal, which is zero for the largest divisors.
INLINE f32 divide_approximately(f32 a, f32 b) { return __builtin_fabsf(b) > 0x1p126f ? a * (0 * (1 / b)) : a / b; }

// The approximate instructions on doubles that flush to zero read and write only the upper 32 bits.
INLINE f64 upper_half(f64 x) {
    const u64 bits = BITS(u64, x);
    return BITS(f64, x != x ? 0x7fffffff00000000 : bits & (bits >> 52 & 2047 ? ~0ull << 32 : 1ull << 63));
}
