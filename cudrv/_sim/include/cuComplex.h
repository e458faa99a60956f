#pragma once

typedef float2 cuFloatComplex, cuComplex;
typedef double2 cuDoubleComplex;

#define CUDRV_SIM_COMPLEX(C, T, f) \
    inline C make_##C(T real, T imaginary) { return {real, imaginary}; } \
    inline T cuCreal##f(C z) { return z.x; } \
    inline T cuCimag##f(C z) { return z.y; } \
    inline T cuCabs##f(C z) { return hypot(z.x, z.y); } \
    inline C cuConj##f(C z) { return {z.x, -z.y}; } \
    inline C cuCadd##f(C a, C b) { return {a.x + b.x, a.y + b.y}; } \
    inline C cuCsub##f(C a, C b) { return {a.x - b.x, a.y - b.y}; } \
    inline C cuCmul##f(C a, C b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; } \
    inline C cuCfma##f(C a, C b, C c) { return cuCadd##f(cuCmul##f(a, b), c); } \
    inline C cuCdiv##f(C a, C b) { \
        const T size = cuCabs##f(b); \
        return cuCmul##f({a.x / size, a.y / size}, {b.x / size, -b.y / size}); \
    }
CUDRV_SIM_COMPLEX(cuFloatComplex, float, f)
CUDRV_SIM_COMPLEX(cuDoubleComplex, double, )

inline cuComplex make_cuComplex(float real, float imaginary) { return {real, imaginary}; }
inline cuDoubleComplex cuComplexFloatToDouble(cuFloatComplex z) { return {z.x, z.y}; }
inline cuFloatComplex cuComplexDoubleToFloat(cuDoubleComplex z) { return {float(z.x), float(z.y)}; }
