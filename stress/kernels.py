"""The kernels under test, each with its meaning in NumPy.

They run as one block, and read all their input before they write, so overlapping arguments have one right
answer. Every output element depends on every input element and its position.
"""

import functools

import numpy as np

import cudrv
from stress.device import on_simulator

C_TYPES = {"u1": "unsigned char", "u4": "unsigned int", "u8": "unsigned long long"}

SOURCE = r"""
typedef unsigned long long Word;

// On a GPU, races need work that is still running when the host has moved on.
__device__ void linger(int cycles) {
#ifndef __CUDRV_SIM__
    for (long long start = clock64(); clock64() - start < cycles;) {}
#endif
}

template <class X> __device__ Word digest(const X* x, long long n, Word salt) {
    __shared__ Word total;
    if (threadIdx.x == 0) total = salt;
    __syncthreads();
    Word sum = 0;
    for (long long i = threadIdx.x; i < n; i += blockDim.x) sum += x[i] * Word(2 * i + 1);
    atomicAdd(&total, sum);
    __syncthreads();
    Word mixed = total * 0x9E3779B97F4A7C15ull;
    return mixed ^ mixed >> 37;
}

template <class Y> __device__ void update(Y* y, long long n, Word keep, Word word) {
    for (long long i = threadIdx.x; i < n; i += blockDim.x) y[i] = Y(y[i] * keep + word + i * (word >> 8 | 1));
    __syncthreads();
}

template <class X, class Y>
__global__ void blend(const X* x, long long nx, Y* y, long long ny, int keep, int salt, int cycles) {
    linger(cycles);
    update(y, ny, keep, digest(x, nx, salt));
}

template <class X, class Y>
__global__ void stir(X* x, long long nx, Y* y, long long ny, int write_x, int salt, int cycles) {
    linger(cycles);
    Word word = digest(x, nx, salt);
    update(y, ny, 3, word);
    if (write_x) update(x, nx, 5, word);
}

// Its code never reads y, so writeonly spares the upload.
template <class X, class Y>
__global__ void overwrite(const X* x, long long nx, Y* y, long long ny, int, int salt, int cycles) {
    linger(cycles);
    update(y, ny, 0, digest(x, nx, salt));
}

__global__ void poke(Word address, long long n, int salt) { update((unsigned char*)address, n, 3, salt); }
"""

LINGER_CYCLES = 200_000
_WORD = (1 << 64) - 1


def _name(kernel, x, y):
    return f"{kernel}<{C_TYPES[x]}, {C_TYPES[y]}>"


@functools.cache
def module():
    names = [_name(kernel, x, y) for kernel in ("blend", "stir", "overwrite") for x in C_TYPES for y in C_TYPES]
    built = cudrv.module(SOURCE, [*names, "poke"])
    built["poke"].compile()  # in the global state, so that every other state shares the build
    return built


def _code_of(array):
    return np.dtype(array.dtype.removeprefix("torch.") if isinstance(array.dtype, str) else array.dtype).str[1:]


def _threads():
    return 2 if on_simulator() else 256


def launch(effect, x, y, salt, stream=None, linger=False):
    """`effect` is one of EFFECTS. The arrays are of any kind that cudrv takes."""
    kernel, flag = _CALLS[effect]
    name, nx, ny = _name(kernel, _code_of(x), _code_of(y)), x.size, y.size
    x, y = (cudrv.packed(array) if len(array.shape) > 1 else array for array in (x, y))
    x, y = cudrv.readonly(x) if effect == "readonly" else x, cudrv.writeonly(y) if effect == "writeonly" else y
    module()[name].configure(1, _threads(), stream=stream)(x, nx, y, ny, flag, salt, LINGER_CYCLES * linger)


def poke(array, ptr, salt, stream, named):
    """Write a DeviceArray through its `ptr`, whether or not it is `named` in `uses`."""
    module()["poke"].configure(1, _threads(), stream=stream, uses=[array] * named)(ptr, array.nbytes, salt)


_CALLS = {"update": ("blend", 3), "both": ("stir", 1), "writeonly": ("overwrite", 0), "readonly": ("stir", 0)}
EFFECTS = tuple(_CALLS)


def _update(y, keep, word):
    ramp = np.arange(y.size, dtype=np.uint64).reshape(y.shape) * np.uint64(word >> 8 | 1)
    y[...] = y.astype(np.uint64) * np.uint64(keep) + np.uint64(word) + ramp


def launch_on_host(effect, x, y, salt):
    total = int(x.astype(np.uint64).ravel() @ np.arange(1, 2 * x.size, 2, dtype=np.uint64)) + salt
    mixed = total * 0x9E3779B97F4A7C15 & _WORD
    word = mixed ^ mixed >> 37
    _update(y, 0 if effect == "writeonly" else 3, word)
    if effect == "both":
        _update(x, 5, word)


def poke_on_host(array, salt):
    _update(array.view(np.uint8), 3, salt)
