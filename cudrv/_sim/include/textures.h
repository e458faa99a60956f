// Reading textures, and reading and writing surfaces. A texture has one level of detail.
//
// NVIDIA documents filtering only roughly. The arithmetic here is what a GPU of compute capability 9.0 was seen to do.
#pragma once

#include "floats.h"

enum Format : u32 { of_u8, of_u16, of_u32, of_s8, of_s16, of_s32, of_f16, of_f32 };
enum AddressMode : u32 { address_wrap, address_clamp, address_mirror, address_border };
constexpr u32 format_bytes[] = {1, 2, 4, 1, 2, 4, 2, 4};

struct Texture {  // _DESCRIPTION in textures.py
    u64 mark;
    u8* texels;
    u32 size[3], channels;
    Format format;
    AddressMode address;
    u32 linear, normalized, unit_range, flat;

    u32 texel_bytes() const { return channels * format_bytes[format]; }
    u8* row(u64 y, u64 z) const { return texels + (z * size[1] + y) * size[0] * texel_bytes(); }

    // The bits that a register gets. A place outside the texture, or a channel that it lacks, is zero.
    u32 read(const s64* place, u32 channel) const {
        for (u32 axis = 0; axis < 3; axis++)
            if (u64(place[axis]) >= size[axis]) return 0;
        if (channel >= channels) return 0;
        const u8* at = row(place[1], place[2]) + place[0] * texel_bytes() + channel * format_bytes[format];
        switch (format) {
            case of_u8: return small(*at);
            case of_u16: return small(*(const u16*)at);
            case of_s8: return small(*(const s8*)at);
            case of_s16: return small(*(const s16*)at);
            case of_f16: return BITS(u32, widen<5, 10>(*(const u16*)at));
            default: return *(const u32*)at;
        }
    }

    template <class T> u32 small(T value) const {
        return unit_range ? BITS(u32, greater(f32(value) / highest<T>, -1.0f)) : u32(value);
    }
};

static inline const Texture& find_texture(Thread& t, u64 handle) {
    // A GPU's handles are small numbers, and those are no addresses here.
    if (handle >> 16 == 0 || ((const Texture*)handle)->mark != 0x7E870BEC7E870BEC)
        fail(t, illegal_address, "used a number that is no texture or surface object");
    return *(const Texture*)handle;
}

static inline s64 apply_address_mode(AddressMode mode, s64 index, s64 size) {
    if (mode == address_border) return index;
    if (mode == address_clamp) return greater<s64>(lesser(index, size - 1), 0);
    const s64 period = mode == address_wrap ? size : 2 * size, folded = (index % period + period) % period;
    return folded < size ? folded : period - 1 - folded;
}

// The hardware's position along an axis, in 256ths of a texel. For filtering, it counts from the first centre.
static inline s64 fixed_position(const Texture& texture, u32 axis, f32 coordinate) {
    f64 x = coordinate == coordinate ? lesser(greater(coordinate, -0x1p40f), 0x1p40f) : 0;
    if (texture.normalized) {
        if (texture.address == address_wrap || texture.address == address_mirror) x = __builtin_fmod(x, 2);
        // The coordinate keeps 21 bits after the point, and more in a texture of over 2^14 texels along any axis.
        const u32 longest = greater(texture.size[0], greater(texture.size[1], texture.size[2]));
        const f64 steps = 1ull << greater(32 - leading_zeros(longest - 1) + 7, 21u);
        x = lesser(greater(__builtin_floor(x * steps) / steps, -4.0), 4.0) * texture.size[axis];
    }
    const s64 fixed = __builtin_floor(x * 256 - (texture.linear ? 127.5 : 0));
    if (texture.address != address_clamp) return fixed;
    return greater<s64>(lesser<s64>(fixed, 256 * s64(texture.size[axis] - 1)), 0);
}

// The weights of the eight corners, in 256ths. The whole is split along z, x and y in turn, rounding each time.
static inline void weigh_corners(const u32* fraction, u32* weights) {
    const auto part = [](u32 whole, u32 share) { return (whole * share + 128) / 256; };
    for (u32 z = 0; z < 2; z++, weights += 4) {
        const u32 whole = z ? fraction[2] : 256 - fraction[2], right = part(whole, fraction[0]), left = whole - right;
        weights[0] = part(left, 256 - fraction[1]), weights[2] = left - weights[0];
        weights[3] = part(right, fraction[1]), weights[1] = right - weights[3];
    }
}

// Integers are filtered to 16 bits. Each four floats are aligned to the largest, keeping 4 bits more than their
// own, and the sum is rounded to their precision with ties away from zero.
static inline f32 blend(Format format, const f32* values, const u32* weights) {
    const int precision = format == of_f16 ? 11 : 24;
    const f64 top = format == of_s16 ? 32767 : 65535;
    const f64 least_normal = format == of_f16 ? 0x1p-14 : 0x1p-126;
    f64 sum = 0;
    int exponent;
    for (u32 corner = 0; corner < 8; corner++) {
        // An infinity or a NaN counts even where its weight was rounded down to nothing.
        if (!__builtin_isfinite(values[corner])) sum += values[corner];
        if (!weights[corner]) continue;
        f32 largest = least_normal;
        for (u32 i = corner & 4; i < (corner & 4) + 4; i++)
            if (weights[i]) largest = maximum(largest, __builtin_fabsf(values[i]));
        __builtin_frexp(largest, &exponent);
        const f64 scale = __builtin_ldexp(1, precision + 4 - exponent), value = flush(values[corner]);
        const f64 kept = format >= of_f16 ? __builtin_trunc(value * scale) / scale : __builtin_rint(value * top);
        sum += kept * weights[corner];
    }
    if (format < of_f16) return f32(greater(__builtin_floor(sum / 256 + 0.5), -top)) / f32(top);
    if (sum != sum) return BITS(f32, format == of_f16 ? 0x7fffe000 : 0x7fffffff);
    __builtin_frexp(greater(__builtin_fabs(sum / 256), least_normal), &exponent);
    const f64 significand = __builtin_round(__builtin_ldexp(sum / 256, precision - exponent));
    return flush(__builtin_ldexp(significand, exponent - precision));
}

// `layer` is the place along the depth, unless all three axes are sampled.
static inline void sample(Texture texture, u32 axes, u32 layer, const f32* position, u32* result) {
    if (!texture.normalized && texture.address != address_border) texture.address = address_clamp;
    if (texture.flat) axes = 1;
    s64 first[3] = {0, 0, lesser(layer, texture.size[2] - 1)};
    u32 fraction[3] = {}, weights[8];
    for (u32 axis = 0; axis < axes; axis++) {
        const s64 fixed = fixed_position(texture, axis, position[axis]);
        first[axis] = fixed >> 8, fraction[axis] = texture.linear ? fixed & 255 : 0;
    }
    weigh_corners(fraction, weights);
    f32 values[4][8] = {};
    for (u32 corner = 0; corner < 8; corner++) {
        if (corner & ~(!!fraction[0] | !!fraction[1] << 1 | !!fraction[2] << 2)) continue;
        s64 place[3];
        for (u32 axis = 0; axis < 3; axis++)
            place[axis] = apply_address_mode(texture.address, first[axis] + (corner >> axis & 1), texture.size[axis]);
        for (u32 channel = 0; channel < 4; channel++) values[channel][corner] = BITS(f32, texture.read(place, channel));
    }
    for (const f32* corners : values)
        *result++ = BITS(u32, texture.linear ? blend(texture.format, corners, weights) : corners[0]);
}

// The direction's largest component chooses the face, and the other two give the place on it.
static inline void sample_cube(Texture texture, u32 layer, const f32* direction, u32* result) {
    const f32 x = direction[0], y = direction[1], z = direction[2];
    const f32 sizes[] = {__builtin_fabsf(x), __builtin_fabsf(y), __builtin_fabsf(z)};
    const u32 axis = sizes[2] >= greater(sizes[0], sizes[1]) ? 2 : sizes[1] >= sizes[0];
    const u32 face = 2 * axis + (direction[axis] < 0);
    const f32 across[] = {-z, z, x, x, x, -x}, down[] = {-y, -y, z, -z, -y, -y};
    const f32 position[] = {(across[face] / sizes[axis] + 1) / 2, (down[face] / sizes[axis] + 1) / 2};
    texture.normalized = true, texture.address = address_clamp;
    sample(texture, 2, 6 * lesser(layer, texture.size[2] / 6 - 1) + face, position, result);
}

static inline void fetch(const Texture& texture, s32 index, u32* result) {
    const s64 place[3] = {index, 0, 0};
    for (u32 channel = 0; channel < 4; channel++) result[channel] = texture.read(place, channel);
}

enum Boundary { boundary_trap, boundary_clamp, boundary_zero };

// `x` counts bytes. Gives null for an access that is to be left out.
static inline u8* on_surface(Thread& t, const Texture& surface, Boundary boundary, u32 size, s32 x, s32 y, s32 z) {
    if (x % size) __builtin_trap();
    s64 place[] = {x / s32(size), y, z};
    const s64 bounds[] = {s64(surface.size[0]) * surface.texel_bytes() / size, surface.size[1], surface.size[2]};
    for (u32 axis = 0; axis < 3; axis++) {
        if (place[axis] >= 0 && place[axis] < bounds[axis]) continue;
        if (boundary == boundary_zero) return nullptr;
        if (boundary == boundary_trap || !bounds[axis]) fail(t, illegal_address, "went outside a surface");
        place[axis] = apply_address_mode(address_clamp, place[axis], bounds[axis]);
    }
    return surface.row(place[1], place[2]) + place[0] * size;
}
