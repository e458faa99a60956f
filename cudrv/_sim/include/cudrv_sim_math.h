// Device math, from the host's libm. <cmath> alone takes longer to compile than a kernel should, so the
// functions are declared here. Overloads are templates, which give way to <cmath>'s if it is included.
#pragma once

namespace cudrv_sim {
template <class T, class R = T> struct IfFloat {};
template <class R> struct IfFloat<float, R> { using type = R; };
template <class T, class R = T> struct IfReal : IfFloat<T, R> {};
template <class R> struct IfReal<double, R> { using type = R; };
template <class T, class R = T> struct IfLong {};
template <class R> struct IfLong<long, R> { using type = R; };
template <class R> struct IfLong<long long, R> { using type = R; };
constexpr double pi = 3.14159265358979323846;
}  // namespace cudrv_sim

#define CUDRV_SIM_IF_FLOAT(R) template <class T> inline typename cudrv_sim::IfFloat<T, R>::type
#define CUDRV_SIM_C extern "C" inline  // for names that some version of glibc declares too

#define CUDRV_SIM_ROUNDING(name, R) \
    extern "C" R name(double) noexcept; \
    extern "C" R name##f(float) noexcept;
#define CUDRV_SIM_UNARY(name) \
    extern "C" double name(double) noexcept; \
    extern "C" float name##f(float) noexcept; \
    CUDRV_SIM_IF_FLOAT(float) name(T x) { return name##f(x); }
#define CUDRV_SIM_BINARY(name, DoubleY, FloatY) \
    extern "C" double name(double, DoubleY) noexcept; \
    extern "C" float name##f(float, FloatY) noexcept; \
    CUDRV_SIM_IF_FLOAT(float) name(T x, FloatY y) { return name##f(x, y); }
#define CUDRV_SIM_PAIR(name) \
    extern "C" double name(double, double) noexcept; \
    extern "C" float name##f(float, float) noexcept; \
    CUDRV_SIM_IF_FLOAT(float) name(T x, T y) { return name##f(x, y); }

CUDRV_SIM_UNARY(acos) CUDRV_SIM_UNARY(acosh) CUDRV_SIM_UNARY(asin) CUDRV_SIM_UNARY(asinh)
CUDRV_SIM_UNARY(atan) CUDRV_SIM_UNARY(atanh) CUDRV_SIM_UNARY(cbrt) CUDRV_SIM_UNARY(ceil)
CUDRV_SIM_UNARY(cos) CUDRV_SIM_UNARY(cosh) CUDRV_SIM_UNARY(erf) CUDRV_SIM_UNARY(erfc)
CUDRV_SIM_UNARY(exp) CUDRV_SIM_UNARY(exp2) CUDRV_SIM_UNARY(exp10) CUDRV_SIM_UNARY(expm1)
CUDRV_SIM_UNARY(fabs) CUDRV_SIM_UNARY(floor) CUDRV_SIM_UNARY(j0) CUDRV_SIM_UNARY(j1)
CUDRV_SIM_UNARY(lgamma) CUDRV_SIM_UNARY(log) CUDRV_SIM_UNARY(log10) CUDRV_SIM_UNARY(log1p)
CUDRV_SIM_UNARY(log2) CUDRV_SIM_UNARY(logb) CUDRV_SIM_UNARY(nearbyint) CUDRV_SIM_UNARY(rint)
CUDRV_SIM_UNARY(round) CUDRV_SIM_UNARY(sin) CUDRV_SIM_UNARY(sinh) CUDRV_SIM_UNARY(sqrt)
CUDRV_SIM_UNARY(tan) CUDRV_SIM_UNARY(tanh) CUDRV_SIM_UNARY(tgamma) CUDRV_SIM_UNARY(trunc)
CUDRV_SIM_UNARY(y0) CUDRV_SIM_UNARY(y1)
CUDRV_SIM_PAIR(atan2) CUDRV_SIM_PAIR(copysign) CUDRV_SIM_PAIR(fdim) CUDRV_SIM_PAIR(fmax)
CUDRV_SIM_PAIR(fmin) CUDRV_SIM_PAIR(fmod) CUDRV_SIM_PAIR(hypot) CUDRV_SIM_PAIR(nextafter)
CUDRV_SIM_PAIR(pow) CUDRV_SIM_PAIR(remainder)
CUDRV_SIM_BINARY(ldexp, int, int) CUDRV_SIM_BINARY(scalbn, int, int) CUDRV_SIM_BINARY(scalbln, long, long)
CUDRV_SIM_BINARY(frexp, int*, int*) CUDRV_SIM_BINARY(modf, double*, float*)
CUDRV_SIM_ROUNDING(lrint, long) CUDRV_SIM_ROUNDING(llrint, long long) CUDRV_SIM_ROUNDING(ilogb, int)
CUDRV_SIM_ROUNDING(lround, long) CUDRV_SIM_ROUNDING(llround, long long)

extern "C" {
double fma(double, double, double) noexcept;
float fmaf(float, float, float) noexcept;
void sincos(double, double*, double*) noexcept;
void sincosf(float, float*, float*) noexcept;
double remquo(double, double, int*) noexcept;
float remquof(float, float, int*) noexcept;
double jn(int, double) noexcept;
float jnf(int, float) noexcept;
double yn(int, double) noexcept;
float ynf(int, float) noexcept;
double nan(const char*) noexcept;
float nanf(const char*) noexcept;
int abs(int) noexcept;
long labs(long) noexcept;
long long llabs(long long) noexcept;
}
CUDRV_SIM_IF_FLOAT(float) fma(T x, T y, T z) { return fmaf(x, y, z); }
CUDRV_SIM_IF_FLOAT(void) sincos(T x, float* sine, float* cosine) { sincosf(x, sine, cosine); }

template <class T> inline typename cudrv_sim::IfReal<T>::type abs(T x) { return fabs(x); }
template <class T> inline typename cudrv_sim::IfLong<T>::type abs(T x) { return x < 0 ? -x : x; }

#define CUDRV_SIM_CLASSIFY(name) \
    template <class T> inline typename cudrv_sim::IfReal<T, bool>::type name(T x) { return __builtin_##name(x); }
CUDRV_SIM_CLASSIFY(isnan) CUDRV_SIM_CLASSIFY(isinf) CUDRV_SIM_CLASSIFY(isfinite) CUDRV_SIM_CLASSIFY(signbit)

namespace cudrv_sim {
// sin(pi x) for |x| <= 1, exact at multiples of a half.
inline double sine_of_turn(double x) { return sin(pi * (fabs(x) > 0.5 ? copysign(1.0, x) - x : x)); }

// The x with erfc(x) = y, for y <= 1. Newton's method on the logarithm converges from this start.
inline double invert_erfc(double y) {
    if (!(y > 0)) return y == 0 ? __builtin_inf() : __builtin_nan("");
    double x = sqrt(-log(y));
    for (int step = 0; step < 12; step++) x += log(erfc(x) / y) * erfc(x) * exp(x * x) * sqrt(pi) / 2;
    return x;
}

inline double invert_erf(double y) {
    if (!(fabs(y) < 0.5)) return copysign(invert_erfc(1 - fabs(y)), y);
    double x = y;
    for (int step = 0; step < 6; step++) x -= (erf(x) - y) * exp(x * x) * sqrt(pi) / 2;
    return x;
}
}  // namespace cudrv_sim

#define CUDRV_SIM_DERIVED(name, formula) \
    CUDRV_SIM_C double name(double x) noexcept { return formula; } \
    CUDRV_SIM_C float name##f(float x) noexcept { return float(name(double(x))); } \
    CUDRV_SIM_IF_FLOAT(float) name(T x) { return name##f(x); }

CUDRV_SIM_DERIVED(rsqrt, 1 / sqrt(x))
CUDRV_SIM_DERIVED(rcbrt, 1 / cbrt(x))
CUDRV_SIM_DERIVED(sinpi, cudrv_sim::sine_of_turn(remainder(x, 2.0)))
CUDRV_SIM_DERIVED(cospi, cudrv_sim::sine_of_turn(0.5 - fabs(remainder(x, 2.0))))
CUDRV_SIM_DERIVED(erfinv, cudrv_sim::invert_erf(x))
CUDRV_SIM_DERIVED(erfcinv, x > 1 ? -cudrv_sim::invert_erfc(2 - x) : cudrv_sim::invert_erfc(x))
CUDRV_SIM_DERIVED(normcdf, erfc(-x / sqrt(2.0)) / 2)
CUDRV_SIM_DERIVED(normcdfinv, -sqrt(2.0) * erfcinv(2 * x))

inline void sincospi(double x, double* sine, double* cosine) { *sine = sinpi(x), *cosine = cospi(x); }
inline void sincospif(float x, float* sine, float* cosine) { *sine = sinpif(x), *cosine = cospif(x); }
inline double rhypot(double x, double y) { return 1 / hypot(x, y); }
inline float rhypotf(float x, float y) { return 1 / hypotf(x, y); }
inline double norm3d(double x, double y, double z) { return hypot(hypot(x, y), z); }
inline float norm3df(float x, float y, float z) { return norm3d(x, y, z); }
inline double rnorm3d(double x, double y, double z) { return 1 / norm3d(x, y, z); }
inline float rnorm3df(float x, float y, float z) { return rnorm3d(x, y, z); }
inline double norm4d(double x, double y, double z, double w) { return hypot(hypot(x, y), hypot(z, w)); }
inline float norm4df(float x, float y, float z, float w) { return norm4d(x, y, z, w); }
inline float fdividef(float x, float y) { return x / y; }

#define CUDRV_SIM_ORDER(R, A, B) \
    inline R min(A a, B b) { return (R)a < (R)b ? a : b; } \
    inline R max(A a, B b) { return (R)a > (R)b ? a : b; }
#define CUDRV_SIM_INTEGER_ORDER(R, A, B) \
    CUDRV_SIM_ORDER(R, A, B) \
    CUDRV_SIM_ORDER(unsigned R, unsigned A, unsigned B) \
    CUDRV_SIM_ORDER(unsigned R, A, unsigned B) \
    CUDRV_SIM_ORDER(unsigned R, unsigned A, B)
#define CUDRV_SIM_REAL_ORDER(A, B) \
    inline auto min(A a, B b) { return fmin(decltype(a + b)(a), decltype(a + b)(b)); } \
    inline auto max(A a, B b) { return fmax(decltype(a + b)(a), decltype(a + b)(b)); }
CUDRV_SIM_INTEGER_ORDER(int, int, int) CUDRV_SIM_INTEGER_ORDER(long, long, long)
CUDRV_SIM_INTEGER_ORDER(long long, long long, long long)
// int64_t is long here, and long long under NVRTC.
CUDRV_SIM_INTEGER_ORDER(long long, long, long long) CUDRV_SIM_INTEGER_ORDER(long long, long long, long)
CUDRV_SIM_REAL_ORDER(float, float) CUDRV_SIM_REAL_ORDER(double, double)
CUDRV_SIM_REAL_ORDER(float, double) CUDRV_SIM_REAL_ORDER(double, float)

inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }
inline long long llmin(long long a, long long b) { return min(a, b); }
inline long long llmax(long long a, long long b) { return max(a, b); }
inline unsigned long long ullmin(unsigned long long a, unsigned long long b) { return min(a, b); }
inline unsigned long long ullmax(unsigned long long a, unsigned long long b) { return max(a, b); }
