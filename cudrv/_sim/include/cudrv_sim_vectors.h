// Vector types, with CUDA's sizes and alignments.
#pragma once

#define CUDRV_SIM_VECTOR4(name, T, alignment) \
    struct alignas(alignment) name { T x, y, z, w; }; \
    inline name make_##name(T x, T y, T z, T w) { return {x, y, z, w}; }

#define CUDRV_SIM_VECTORS_BUT_3(name, T) \
    struct name##1 { T x; }; \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
    inline name##1 make_##name##1(T x) { return {x}; } \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
    inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
    CUDRV_SIM_VECTOR4(name##4, T, sizeof(T) < 4 ? 4 * sizeof(T) : 16)

#define CUDRV_SIM_VECTORS(name, T) \
    struct name##3 { T x, y, z; }; \
    CUDRV_SIM_VECTORS_BUT_3(name, T)

#define CUDRV_SIM_WIDE_VECTORS(name, T) \
    CUDRV_SIM_VECTORS(name, T) \
    CUDRV_SIM_VECTOR4(name##4_16a, T, 16) \
    CUDRV_SIM_VECTOR4(name##4_32a, T, 32)

CUDRV_SIM_VECTORS(char, signed char)
CUDRV_SIM_VECTORS(uchar, unsigned char)
CUDRV_SIM_VECTORS(short, short)
CUDRV_SIM_VECTORS(ushort, unsigned short)
CUDRV_SIM_VECTORS(int, int)
CUDRV_SIM_VECTORS_BUT_3(uint, unsigned)
CUDRV_SIM_VECTORS(float, float)
CUDRV_SIM_WIDE_VECTORS(long, long)
CUDRV_SIM_WIDE_VECTORS(ulong, unsigned long)
CUDRV_SIM_WIDE_VECTORS(longlong, long long)
CUDRV_SIM_WIDE_VECTORS(ulonglong, unsigned long long)
CUDRV_SIM_WIDE_VECTORS(double, double)
