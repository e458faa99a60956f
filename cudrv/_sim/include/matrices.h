// The tensor cores: wmma, mma, and the instructions that move their matrices.
//
// PTX fixes where mma keeps each element, and leaves wmma's layout open. Here wmma uses mma's.
#pragma once

#include "memory.h"
#include "warps.h"

enum Element { as_b1, as_u4, as_s4, as_u8, as_s8, as_s32, as_f16, as_bf16, as_tf32, as_f32, as_f64 };
constexpr u32 element_bits[] = {1, 4, 4, 8, 8, 32, 16, 16, 32, 32, 64};

// One matrix of D = A B + C, spread over the registers of a warp. D has the role of C.
struct Fragment {
    char role;  // 'a', 'b' or 'c'
    Element element;
    u32 rows, columns;

    u32 bits() const { return element_bits[element]; }
    u32 per_lane() const { return rows * columns / 32; }

    // The matrix is cut into tiles. In each, four lanes share a row (a column, for B), and each has a run of it.
    void locate(u32 lane, u32 index, u32& row, u32& column) const {
        const u32 run = role == 'c' ? 2 : greater(32 / bits(), 1u), tile = index / run;
        const u32 along = lane % 4 * run + index % run, across = lane / 4;
        const u32 tiles_down = rows / (role == 'b' ? 4 * run : 8);
        row = role == 'b' ? tile % tiles_down * 4 * run + along : tile % tiles_down * 8 + across;
        column = role == 'b' ? tile / tiles_down * 8 + across : tile / tiles_down * 4 * run + along;
    }
};

// A lane's part of the matrices. A function has one of these for all its instructions, which stay out of line:
// kernels have thousands of them, and the host's compiler is slow with so many arrays.
union Registers {
    u32 as_u32[16];
    u64 as_u64[8];
};

struct Operands {
    Registers a, b, c, d;
    const struct Product* product;
};

#define OUT_OF_LINE static inline __attribute__((noinline))

static inline u64 get_element(const void* data, u64 index, u32 bits) {
    if (bits >= 32) return bits == 32 ? ((const u32*)data)[index] : ((const u64*)data)[index];
    if (bits == 16) return ((const u16*)data)[index];
    return ((const u8*)data)[index * bits / 8] >> index * bits % 8 & low_mask(bits);
}

// An element of less than a byte must be zero beforehand.
static inline void set_element(void* data, u64 index, u32 bits, u64 value) {
    if (bits >= 8) __builtin_memcpy((u8*)data + index * bits / 8, &value, bits / 8);
    else ((u8*)data)[index * bits / 8] |= value << index * bits % 8;
}

// wmma.load and wmma.store. A fragment of halves has more registers than elements, and repeats them.
template <char role, Element element, u32 rows, u32 columns, u32 size, bool in_shared, bool by_rows, bool store>
OUT_OF_LINE void move_fragment(Thread& t, Registers* registers, u64 address, u32 stride) {
    const Fragment fragment = {role, element, rows, columns};
    const u32 bits = fragment.bits();
    if (!store) *registers = {};
    sync_warp(t, ~0u);
    for (u32 index = 0; index < 8 * size / bits; index++) {
        u32 row, column;
        fragment.locate(t.rank % 32, index % fragment.per_lane(), row, column);
        const u64 place = by_rows ? u64(row) * stride + column : u64(column) * stride + row;
        const u64 first = address + place * bits / 8;
        u8* memory = in_shared ? shared<1>(t, first) : (u8*)first;
        if (first % greater(bits / 8, 1u)) __builtin_trap();
        if (store) set_element(memory, 0, bits, get_element(registers, index, bits));
        else set_element(registers, index, bits, get_element(memory, bits < 8 ? place % (8 / bits) : 0, bits));
    }
    sync_warp(t, ~0u);
}

static inline f64 decode(u64 bits, Element element) {
    switch (element) {
        case as_s4: return s8(bits << 4) >> 4;
        case as_s8: return s8(bits);
        case as_s32: return s32(bits);
        case as_f16: return widen<5, 10>(bits);
        case as_bf16: return widen<8, 7>(bits);
        case as_tf32: return widen<8, 10>(bits >> 13);
        case as_f32: return BITS(f32, u32(bits));
        case as_f64: return BITS(f64, bits);
        default: return bits;
    }
}

// The power of two that the number's exponent field stands for. Zero has none.
static inline f64 magnitude(f64 x, Element element) {
    if (x == 0) return 0;
    return greater(BITS(f64, BITS(u64, x) & 2047ull << 52), element == as_f16 ? 0x1p-14 : 0x1p-126);
}

struct Product {
    Fragment a, b, c, d;
    u32 step;           // how many products of floats are added at once
    Rounding rounding;  // for doubles
    bool saturates;     // for integers
    bool exclusive_or;  // for single bits, in place of their product
};

// A tensor core of compute capability 9.0 does not round as it adds. It aligns the exact products and C to the
// largest exponent among them, keeps 25 bits after the point of each, and cuts the sum off to a float.
static inline u64 float_dot(const Product& product, const f64* a, const f64* b, f64 c) {
    const u32 depth = product.step;
    f64 largest = magnitude(c, product.c.element), plain = c;
    for (u32 k = 0; k < depth; k++) {
        largest = greater(magnitude(a[k], product.a.element) * magnitude(b[k], product.b.element), largest);
        plain += a[k] * b[k];
    }
    f64 sum = plain + 0.0;
    if (plain - plain == 0 && largest != 0) {
        const f64 scale = 0x1p25 / greater(largest, 0x1p-133);
        s64 units = c * scale;
        for (u32 k = 0; k < depth; k++) units += s64(a[k] * b[k] * scale);
        sum = units / scale;
    }
    if (product.d.element == as_f16) return narrow<5, 10>(sum, rn);
    return narrow<8, 23>(sum, __builtin_fabs(sum) < 0x1p128 ? rz : rn);
}

static inline u64 dot(const Product& product, const f64* a, const f64* b, f64 c) {
    const u32 depth = product.a.columns;
    if (product.d.element == as_f64) {
        const Rounding mode = product.rounding;
        for (u32 k = 0; k < depth; k++)
            c = mode == rn ? __builtin_fma(a[k], b[k], c) : directed(op_fma, mode, a[k], b[k], c);
        return BITS(u64, c);
    }
    if (product.d.element != as_s32) {
        for (u32 k = 0;; k += product.step) {
            const u64 sum = float_dot(product, a + k, b + k, c);
            if (k + product.step == depth) return sum;
            c = decode(sum, product.d.element);
        }
    }
    for (u32 k = 0; k < depth; k++) c += product.exclusive_or ? a[k] != b[k] : a[k] * b[k];
    return product.saturates ? clamp<s32>(s64(c)) : s64(c);
}

static inline void combine_product(void* const* lanes) {
    const Product& product = *((Operands*)lanes[0])->product;
    const u32 depth = product.a.columns;
    f64 a[16 * 256], b[8 * 256];  // the largest shape is m16n8k256; B is kept by columns
    u32 row, column;
    EACH_LANE(Operands, lane) {
        for (u32 i = 0; i < product.a.per_lane(); i++) {
            product.a.locate(index, i, row, column);
            a[row * depth + column] = decode(get_element(&lane->a, i, product.a.bits()), product.a.element);
        }
        for (u32 i = 0; i < product.b.per_lane(); i++) {
            product.b.locate(index, i, row, column);
            b[column * depth + row] = decode(get_element(&lane->b, i, product.b.bits()), product.b.element);
        }
    }
    EACH_LANE(Operands, lane) {
        for (u32 i = 0; i < product.d.per_lane(); i++) {
            product.d.locate(index, i, row, column);
            const f64 c = decode(get_element(&lane->c, i, product.c.bits()), product.c.element);
            set_element(&lane->d, i, product.d.bits(), dot(product, a + row * depth, b + column * depth, c));
        }
    }
}

// For ldmatrix, stmatrix and movmatrix, whose matrices are 8 by 8 numbers of 16 bits.
struct TileLane {
    u16* row;  // each of the first 8 lanes gives one row of the first matrix, and so on
    u16* registers;
};

template <u32 count, bool transposed, bool store> static void combine_tiles(void* const* lanes) {
    EACH_LANE(TileLane, lane) {
        for (u32 i = 0; i < 2 * count; i++) {
            const u32 across = index / 4, along = index % 4 * 2 + i % 2;
            const TileLane* owner = (TileLane*)lanes[i / 2 * 8 + (transposed ? along : across)];
            u16& element = owner->row[transposed ? across : along];
            if (store) element = lane->registers[i];
            else lane->registers[i] = element;
        }
    }
}

static inline void combine_transposition(void* const* lanes) {
    EACH_LANE(Lane, lane) {
        for (u32 half = 0; half < 2; half++) {
            const Lane* source = (Lane*)lanes[(index % 4 * 2 + half) * 4 + index / 8];
            lane->result |= u32(u16(source->value >> index / 4 % 2 * 16)) << 16 * half;
        }
    }
}

template <Combine combine> static void combine_if_whole(void* const* lanes) {
    for (u32 index = 0; index < 32; index++)
        if (!lanes[index]) return;
    combine(lanes);
}

template <Combine combine> OUT_OF_LINE void with_whole_warp(Thread& t, void* own) {
    if (~t.block.services->collective(~0u, combine_if_whole<combine>, own))
        fail(t, illegal_instruction, "ran a matrix instruction with less than a whole warp");
}
