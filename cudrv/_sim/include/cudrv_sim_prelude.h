// CUDA C++'s built-in declarations, for the host compiler. It comes before every source, so it includes
// nothing heavy from the standard library, and must agree with whatever the source includes later.
#pragma once

#include <assert.h>
#include <stddef.h>

#include "cudrv_sim_abi.h"

#define __CUDRV_SIM__ 1
#define __CUDACC__ 1
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define __CUDA_ARCH__ 900

#define __global__
#define __device__
#define __host__
#define __constant__
#define __managed__
#define __grid_constant__
#define __shared__ thread_local
#define __forceinline__ inline
#define __noinline__  // empty, because the standard headers write __attribute__((__noinline__))
#define __inline_hint__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
#ifdef __clang__
#define CUDRV_SIM_EXPORT __attribute__((visibility("default")))
#else
#define CUDRV_SIM_EXPORT __attribute__((visibility("default"), externally_visible))
#define __builtin_assume(condition) ((void)0)
#endif

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
    constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
    constexpr operator uint3() const { return {x, y, z}; }
};

__attribute__((used)) static thread_local cudrv_sim::Builtins cudrv_sim_builtins;

namespace cudrv_sim {
// GCC takes a const call out of the loop over threads, which it does not do for a thread-local's address.
__attribute__((const, noinline)) static Builtins* builtins() { return &cudrv_sim_builtins; }
}  // namespace cudrv_sim

#ifdef CUDRV_SIM_SHADOWED
// The source may declare a `blockDim` of its own, which rules out macros. These copies are slower.
static thread_local uint3 threadIdx, blockIdx, blockDim, gridDim;
#else
#define threadIdx (static_cast<const uint3&>(cudrv_sim::builtins()->thread))
#define blockIdx (static_cast<const uint3&>(cudrv_sim::builtins()->block))
#define blockDim (static_cast<const uint3&>(cudrv_sim::builtins()->block_size))
#define gridDim (static_cast<const uint3&>(cudrv_sim::builtins()->grid_size))
#endif
constexpr int warpSize = 32;

namespace cudrv_sim {

inline void refresh_copies() {
#ifdef CUDRV_SIM_SHADOWED
    const Builtins& now = *builtins();
    threadIdx = now.thread, blockIdx = now.block, blockDim = now.block_size, gridDim = now.grid_size;
#endif
}

// Other threads may run during a service. The default argument lives until the caller's statement ends.
struct Resume {
    ~Resume() { refresh_copies(); }
};
inline const Services& services(const Resume& = {}) { return *builtins()->services; }

inline unsigned thread_rank() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }

// The bytes of a value as another type, cut short or padded with zeros.
template <class To, class From>
inline To bits(const From& from) {
    To to{};
    __builtin_memcpy((void*)&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

template <class T> struct Identity { using type = T; };
template <class T> using Exactly = typename Identity<T>::type;  // takes no part in deduction

template <class T>
struct Parameter {
    alignas(T) char bytes[sizeof(T)];
    explicit Parameter(const char*& source) {
        __builtin_memcpy(bytes, source, sizeof(T));
        source += sizeof(T);
    }
};

template <auto kernel, class Signature = decltype(kernel)>
struct Entry;

template <auto kernel, bool quiet, class... Types>
struct Entry<kernel, void (*)(Types...) noexcept(quiet)> {
    static constexpr size_t parameter_bytes = (sizeof(Types) + ... + 0);

    Entry(Cursor& cursor, Parameter<Types>... parameters) {
        const uint3 size = builtins()->block_size, first = cursor.next;
        const unsigned turn = cursor.turn;
        uint3& thread = builtins()->thread;
        for (unsigned x = first.x, y = first.y, z = first.z; z < size.z; y = 0, z++) {
            for (; y < size.y; x = 0, y++) {
                for (; x < size.x; x++) {
                    thread.x = x, thread.y = y, thread.z = z;
                    refresh_copies();
                    kernel(*reinterpret_cast<Types*>(parameters.bytes)...);
                    if (cursor.turn != turn) return;
                }
            }
        }
        cursor.finished = true;
    }
    static void run(Cursor* cursor) {
        const char* source = cursor->parameters;
        Entry{*cursor, Parameter<Types>(source)...};  // braces, because they fix the order of evaluation
    }
};

struct Variable {
    const volatile void* address;
    size_t size, is_const;
};

// What a module exports. modules.py reads it.
template <int kernels, int variables>
struct Table {
    Builtins* (*builtins)();
    void (*entries[kernels])(Cursor*);
    Variable variable[variables];
};

}  // namespace cudrv_sim

// For the text that follows the source, where any short name may have become a macro.
template <auto kernel> constexpr auto cudrv_sim_entry = &cudrv_sim::Entry<kernel>::run;
template <auto kernel> constexpr size_t cudrv_sim_parameter_bytes = cudrv_sim::Entry<kernel>::parameter_bytes;
template <class T> constexpr bool cudrv_sim_is_const = false;
template <class T> constexpr bool cudrv_sim_is_const<const T> = true;
template <int kernels, int variables> using cudrv_sim_table_of = cudrv_sim::Table<kernels, variables>;
constexpr auto cudrv_sim_find_builtins = &cudrv_sim::builtins;

extern "C" {
void* malloc(size_t) noexcept;
void free(void*) noexcept;
void* memcpy(void*, const void*, size_t) noexcept;
void* memset(void*, int, size_t) noexcept;
int snprintf(char*, size_t, const char*, ...) noexcept;

inline int printf(const char* format, ...) {
    __builtin_va_list arguments;
    __builtin_va_start(arguments, format);
    const int count = cudrv_sim::builtins()->services ? cudrv_sim::services().print(format, arguments) : 0;
    __builtin_va_end(arguments);
    return count;
}

void __assert_fail(const char*, const char*, unsigned, const char*) noexcept __attribute__((noreturn));
inline void __assert_fail(const char* condition, const char* file, unsigned line, const char* function) noexcept {
    char text[2048];
    snprintf(text, sizeof text, "%s:%u: %s: block: [%u,%u,%u], thread: [%u,%u,%u] Assertion `%s` failed.\n", file,
             line, function, blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z, condition);
    cudrv_sim::services().abort(cudrv_sim::assertion_failed, text);
    __builtin_unreachable();
}
}

[[noreturn]] inline void __trap() {
    cudrv_sim::services().abort(cudrv_sim::launch_failed, "");
    __builtin_unreachable();
}
inline void __brkpt() { __trap(); }

inline void __nanosleep(unsigned nanoseconds) {
    cudrv_sim::services().sleep(nanoseconds < 1000000 ? nanoseconds : 1000000);  // the hardware's limit
}
inline long long clock64() { return cudrv_sim::services().clock(); }
extern "C" inline long clock() noexcept { return clock64(); }

#include "cudrv_sim_vectors.h"
#include "cudrv_sim_math.h"
#include "cudrv_sim_intrinsics.h"
#include "cudrv_sim_atomics.h"
#include "cudrv_sim_sync.h"
