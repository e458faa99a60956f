// Bit, integer, conversion and fast-math intrinsics. The fast ones have a GPU's domain, but not its errors.
#pragma once

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }

inline unsigned long long __brevll(unsigned long long x) {
    unsigned long long reversed = 0;
    for (int bit = 0; bit < 64; bit++) reversed = reversed << 1 | (x >> bit & 1);
    return reversed;
}
inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }

namespace cudrv_sim {
inline u64 join(unsigned low, unsigned high) { return u64(high) << 32 | low; }
}  // namespace cudrv_sim

inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
    unsigned result = 0;
    for (int byte = 0; byte < 4; byte++)
        result |= (cudrv_sim::join(x, y) >> (selector >> 4 * byte & 7) * 8 & 255) << 8 * byte;
    return result;
}
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned by) {
    return cudrv_sim::join(low, high) << min(by, 32u) >> 32;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned by) {
    return cudrv_sim::join(low, high) >> min(by, 32u);
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
    return __funnelshift_lc(low, high, by & 31);
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
    return __funnelshift_rc(low, high, by & 31);
}

inline int __mul24(int a, int b) { return (int(unsigned(a) << 8) >> 8) * (int(unsigned(b) << 8) >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline int __mulhi(int a, int b) { return (long long)a * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline long long __mul64hi(long long a, long long b) { return (__int128)a * b >> 64; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}
inline int __hadd(int a, int b) { return ((long long)a + b) >> 1; }
inline int __rhadd(int a, int b) { return ((long long)a + b + 1) >> 1; }
inline unsigned __uhadd(unsigned a, unsigned b) { return ((unsigned long long)a + b) >> 1; }
inline unsigned __urhadd(unsigned a, unsigned b) { return ((unsigned long long)a + b + 1) >> 1; }
inline unsigned __sad(int a, int b, unsigned sum) { return sum + (a > b ? a - b : b - a); }
inline unsigned __usad(unsigned a, unsigned b, unsigned sum) { return sum + (a > b ? a - b : b - a); }

inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return sum;
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
    return sum;
}

#define CUDRV_SIM_REINTERPRET(name, To, From) \
    inline To name(From x) { return cudrv_sim::bits<To>(x); }
CUDRV_SIM_REINTERPRET(__float_as_int, int, float)
CUDRV_SIM_REINTERPRET(__float_as_uint, unsigned, float)
CUDRV_SIM_REINTERPRET(__int_as_float, float, int)
CUDRV_SIM_REINTERPRET(__uint_as_float, float, unsigned)
CUDRV_SIM_REINTERPRET(__double_as_longlong, long long, double)
CUDRV_SIM_REINTERPRET(__longlong_as_double, double, long long)
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline double __hiloint2double(int high, int low) { return __longlong_as_double(cudrv_sim::join(low, high)); }

namespace cudrv_sim {
// A GPU's conversions to integers saturate. NaN gives zero, or the top bit if either type has 64 bits.
template <class To, class From>
inline To saturate(double whole) {
    constexpr To top = To(1ull << (8 * sizeof(To) - 1)), lowest = To(-1) < 0 ? top : 0, highest = ~lowest;
    if (whole != whole) return sizeof(To) == 8 || sizeof(From) == 8 ? top : 0;
    return whole <= double(lowest) ? lowest : whole >= double(highest) ? highest : To(whole);
}
}  // namespace cudrv_sim

#define CUDRV_SIM_TO_INTEGER(name, To, From) \
    inline To name##_rn(From x) { return cudrv_sim::saturate<To, From>(rint(double(x))); } \
    inline To name##_rz(From x) { return cudrv_sim::saturate<To, From>(trunc(double(x))); } \
    inline To name##_ru(From x) { return cudrv_sim::saturate<To, From>(ceil(double(x))); } \
    inline To name##_rd(From x) { return cudrv_sim::saturate<To, From>(floor(double(x))); }
#define CUDRV_SIM_CONVERSIONS(name, Integer) \
    CUDRV_SIM_TO_INTEGER(__float2##name, Integer, float) \
    CUDRV_SIM_TO_INTEGER(__double2##name, Integer, double) \
    inline float __##name##2float_rn(Integer x) { return x; } \
    inline double __##name##2double_rn(Integer x) { return x; }
CUDRV_SIM_CONVERSIONS(int, int)
CUDRV_SIM_CONVERSIONS(uint, unsigned)
CUDRV_SIM_CONVERSIONS(ll, long long)
CUDRV_SIM_CONVERSIONS(ull, unsigned long long)
inline float __double2float_rn(double x) { return x; }

#define CUDRV_SIM_ARITHMETIC(prefix, T) \
    inline T prefix##add_rn(T a, T b) { return a + b; } \
    inline T prefix##sub_rn(T a, T b) { return a - b; } \
    inline T prefix##mul_rn(T a, T b) { return a * b; } \
    inline T prefix##div_rn(T a, T b) { return a / b; } \
    inline T prefix##rcp_rn(T a) { return 1 / a; } \
    inline T prefix##sqrt_rn(T a) { return sqrt(a); }
CUDRV_SIM_ARITHMETIC(__f, float)
CUDRV_SIM_ARITHMETIC(__d, double)
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * copysignf(0, b) : a / b; }
inline float __saturatef(float x) { return x > 0 ? fminf(x, 1) : 0; }

#define CUDRV_SIM_FAST(name) \
    CUDRV_SIM_C float __##name(float x) noexcept { return name(x); }
CUDRV_SIM_FAST(expf) CUDRV_SIM_FAST(exp10f) CUDRV_SIM_FAST(logf) CUDRV_SIM_FAST(log2f) CUDRV_SIM_FAST(log10f)
CUDRV_SIM_FAST(sinf) CUDRV_SIM_FAST(cosf) CUDRV_SIM_FAST(tanf) CUDRV_SIM_FAST(tanhf)
CUDRV_SIM_C float __powf(float x, float y) noexcept { return exp2(y * log2(double(x))); }
CUDRV_SIM_C void __sincosf(float x, float* sine, float* cosine) noexcept { sincosf(x, sine, cosine); }

// Loads and stores with a cache hint.
#define CUDRV_SIM_LOAD(name) \
    template <class T> inline T name(const T* address) { return *address; }
#define CUDRV_SIM_STORE(name) \
    template <class T> inline void name(T* address, cudrv_sim::Exactly<T> value) { *address = value; }
CUDRV_SIM_LOAD(__ldg) CUDRV_SIM_LOAD(__ldca) CUDRV_SIM_LOAD(__ldcg) CUDRV_SIM_LOAD(__ldcs)
CUDRV_SIM_LOAD(__ldlu) CUDRV_SIM_LOAD(__ldcv)
CUDRV_SIM_STORE(__stwb) CUDRV_SIM_STORE(__stcg) CUDRV_SIM_STORE(__stcs) CUDRV_SIM_STORE(__stwt)
