// Sixteen-bit floats. Each operation is done in double and rounded once, as the hardware's are.
#pragma once

namespace cudrv_sim {

// `precision` counts the stored bits of the significand.
template <int precision>
struct Narrow {
    static constexpr int bias = (1 << (14 - precision)) - 1;
    static constexpr unsigned infinity = 0x7fff >> precision << precision;

    static unsigned short round(double value) {
        if (value != value) return 0x7fff;
        const unsigned sign = signbit(value) ? 0x8000 : 0;
        const double size = fabs(value);
        if (size >= ldexp(1.0, bias + 1)) return sign | infinity;
        const int exponent = size < ldexp(1.0, 1 - bias) ? 1 - bias : ilogb(size);
        // A significand that rounds up to two carries into the exponent, and at the top into infinity.
        return sign | (((exponent + bias - 1) << precision) + unsigned(rint(ldexp(size, precision - exponent))));
    }

    static float widen(unsigned word) {
        const int field = (word & 0x7fff) >> precision, fraction = word & ((1 << precision) - 1);
        const float size = (word & infinity) == infinity ? (fraction ? __builtin_nanf("") : __builtin_inff())
                           : field ? ldexpf(fraction + (1 << precision), field - bias - precision)
                                   : ldexpf(fraction, 1 - bias - precision);
        return word & 0x8000 ? -size : size;
    }
};

// Only integers have a complement. A bool is left to the conversion through float.
template <class T, class = decltype(~T())> struct IfInteger { using type = T; };
template <> struct IfInteger<bool> {};

// As fminf and fmaxf, but with -0 below +0.
inline float lesser(float a, float b) { return a == b ? (signbit(a) ? a : b) : fminf(a, b); }
inline float greater(float a, float b) { return -lesser(-a, -b); }

}  // namespace cudrv_sim

#define CUDRV_SIM_NARROW_OPERATOR(T, T2, op, name) \
    inline T operator op(T a, T b) { return double(float(a)) op double(float(b)); } \
    inline T2 operator op(T2 a, T2 b) { return {a.x op b.x, a.y op b.y}; } \
    inline T& operator op##=(T& a, T b) { return a = a op b; } \
    inline T2& operator op##=(T2& a, T2 b) { return a = a op b; } \
    inline T __h##name(T a, T b) { return a op b; } \
    inline T2 __h##name##2(T2 a, T2 b) { return a op b; }

#define CUDRV_SIM_NARROW_COMPARISON(T, T2, op, name) \
    inline bool operator op(T a, T b) { return float(a) op float(b); } \
    inline bool __h##name(T a, T b) { return a op b && a == a && b == b; } \
    inline T2 __h##name##2(T2 a, T2 b) { return {T(__h##name(a.x, b.x)), T(__h##name(a.y, b.y))}; } \
    inline bool __hb##name##2(T2 a, T2 b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); }

#define CUDRV_SIM_NARROW_MATH(T, T2, name, formula) \
    inline T h##name(T a) { const double x = float(a); return formula; } \
    inline T2 h2##name(T2 a) { return {h##name(a.x), h##name(a.y)}; }

#define CUDRV_SIM_NARROW_INTEGER(T, stem, name, Integer) \
    inline T __##name##2##stem##_rn(Integer x) { return double(x); } \
    CUDRV_SIM_TO_INTEGER(__##stem##2##name, Integer, T)

// `stem` is the type's name within function names, as in __float2half.
#define CUDRV_SIM_NARROW(T, T2, stem, precision) \
    struct T##_raw { unsigned short x; }; \
    struct T { \
        unsigned short word; \
        T() = default; \
        T(T##_raw raw) : word(raw.x) {} \
        T(double value) : word(cudrv_sim::Narrow<precision>::round(value)) {} \
        operator float() const { return cudrv_sim::Narrow<precision>::widen(word); } \
        template <class To, class = typename cudrv_sim::IfInteger<To>::type> \
        operator To() const { return cudrv_sim::saturate<To, T>(truncf(*this)); } \
        operator T##_raw() const { return {word}; } \
    }; \
    struct alignas(4) T2 { \
        T x, y; \
        T2() = default; \
        T2(T x, T y) : x(x), y(y) {} \
    }; \
    CUDRV_SIM_NARROW_OPERATOR(T, T2, +, add) CUDRV_SIM_NARROW_OPERATOR(T, T2, -, sub) \
    CUDRV_SIM_NARROW_OPERATOR(T, T2, *, mul) CUDRV_SIM_NARROW_OPERATOR(T, T2, /, div) \
    CUDRV_SIM_NARROW_COMPARISON(T, T2, ==, eq) CUDRV_SIM_NARROW_COMPARISON(T, T2, !=, ne) \
    CUDRV_SIM_NARROW_COMPARISON(T, T2, <, lt) CUDRV_SIM_NARROW_COMPARISON(T, T2, <=, le) \
    CUDRV_SIM_NARROW_COMPARISON(T, T2, >, gt) CUDRV_SIM_NARROW_COMPARISON(T, T2, >=, ge) \
    inline T operator+(T a) { return a; } \
    inline T operator-(T a) { return -float(a); } \
    inline T2 operator-(T2 a) { return {-a.x, -a.y}; } \
    inline T2 __h2div(T2 a, T2 b) { return a / b; } \
    inline T __hneg(T a) { return -a; } \
    inline T2 __hneg2(T2 a) { return -a; } \
    inline T __habs(T a) { return fabsf(a); } \
    inline T2 __habs2(T2 a) { return {__habs(a.x), __habs(a.y)}; } \
    inline T __hfma(T a, T b, T c) { return fma(double(float(a)), double(float(b)), double(float(c))); } \
    inline T2 __hfma2(T2 a, T2 b, T2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; } \
    inline T __hmin(T a, T b) { return cudrv_sim::lesser(a, b); } \
    inline T __hmax(T a, T b) { return cudrv_sim::greater(a, b); } \
    inline T2 __hmin2(T2 a, T2 b) { return {__hmin(a.x, b.x), __hmin(a.y, b.y)}; } \
    inline T2 __hmax2(T2 a, T2 b) { return {__hmax(a.x, b.x), __hmax(a.y, b.y)}; } \
    inline bool __hisnan(T a) { return a != a; } \
    inline int __hisinf(T a) { return __builtin_isinf(float(a)) ? (float(a) < 0 ? -1 : 1) : 0; } \
    CUDRV_SIM_NARROW_MATH(T, T2, sqrt, sqrt(x)) CUDRV_SIM_NARROW_MATH(T, T2, rsqrt, rsqrt(x)) \
    CUDRV_SIM_NARROW_MATH(T, T2, rcp, 1 / x) CUDRV_SIM_NARROW_MATH(T, T2, exp, exp(x)) \
    CUDRV_SIM_NARROW_MATH(T, T2, exp2, exp2(x)) CUDRV_SIM_NARROW_MATH(T, T2, exp10, exp10(x)) \
    CUDRV_SIM_NARROW_MATH(T, T2, log, log(x)) CUDRV_SIM_NARROW_MATH(T, T2, log2, log2(x)) \
    CUDRV_SIM_NARROW_MATH(T, T2, log10, log10(x)) CUDRV_SIM_NARROW_MATH(T, T2, sin, sin(x)) \
    CUDRV_SIM_NARROW_MATH(T, T2, cos, cos(x)) CUDRV_SIM_NARROW_MATH(T, T2, tanh, tanh(x)) \
    CUDRV_SIM_NARROW_MATH(T, T2, floor, floor(x)) CUDRV_SIM_NARROW_MATH(T, T2, ceil, ceil(x)) \
    CUDRV_SIM_NARROW_MATH(T, T2, trunc, trunc(x)) CUDRV_SIM_NARROW_MATH(T, T2, rint, rint(x)) \
    CUDRV_SIM_NARROW_INTEGER(T, stem, short, short) CUDRV_SIM_NARROW_INTEGER(T, stem, ushort, unsigned short) \
    CUDRV_SIM_NARROW_INTEGER(T, stem, int, int) CUDRV_SIM_NARROW_INTEGER(T, stem, uint, unsigned) \
    CUDRV_SIM_NARROW_INTEGER(T, stem, ll, long long) \
    CUDRV_SIM_REINTERPRET(__##stem##_as_short, short, T) \
    CUDRV_SIM_REINTERPRET(__##stem##_as_ushort, unsigned short, T) \
    CUDRV_SIM_REINTERPRET(__short_as_##stem, T, short) \
    CUDRV_SIM_REINTERPRET(__ushort_as_##stem, T, unsigned short) \
    inline T __float2##stem(float x) { return x; } \
    inline T __float2##stem##_rn(float x) { return x; } \
    inline T __double2##stem(double x) { return x; } \
    inline float __##stem##2float(T x) { return x; } \
    inline T2 make_##stem##2(T x, T y) { return {x, y}; } \
    inline T2 __halves2##stem##2(T x, T y) { return {x, y}; } \
    inline T2 __##stem##2##stem##2(T x) { return {x, x}; } \
    inline T2 __float2##stem##2_rn(float x) { return {x, x}; } \
    inline T2 __floats2##stem##2_rn(float x, float y) { return {x, y}; } \
    inline T2 __float22##stem##2_rn(float2 v) { return {v.x, v.y}; } \
    inline float2 __##stem##22float2(T2 v) { return {v.x, v.y}; } \
    inline T __low2##stem(T2 v) { return v.x; } \
    inline T __high2##stem(T2 v) { return v.y; } \
    inline float __low2float(T2 v) { return v.x; } \
    inline float __high2float(T2 v) { return v.y; } \
    inline T2 __lowhigh2highlow(T2 v) { return {v.y, v.x}; }
