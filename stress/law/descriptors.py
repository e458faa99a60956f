"""Calls whose arrays are inside something else: a view, a struct or a list. They mean what "update" does."""

import functools

import numpy as np

import cudrv
from stress import kernels
from stress.law.model import Part, call_may_be_refused, chunks, own_bytes

FORMS = ("views", "struct", "lists")

_SOURCE = r"""
#include <cudrv.h>
typedef unsigned long long Word;
typedef cudrv::view<const unsigned, 2> In;
typedef cudrv::view<unsigned, 2> Out;

template <class X, class Y> __device__ void blend(X x, long long nx, Y y, long long ny, Word total) {
    for (long long i = 0; i < nx; i++) total += x(i) * Word(2 * i + 1);
    Word mixed = total * 0x9E3779B97F4A7C15ull, word = mixed ^ mixed >> 37;
    for (long long i = 0; i < ny; i++) y(i) = y(i) * 3 + word + i * (word >> 8 | 1);
}

__device__ void blend(In x, Out y, int salt) {
    blend([&](long long i) { return x(i / x.shape[1], i % x.shape[1]); }, x.size(),
          [&](long long i) -> unsigned& { return y(i / y.shape[1], i % y.shape[1]); }, y.size(), salt);
}

struct Job { int salt; In x; Out y; };
__global__ void views(In x, Out y, int salt) { blend(x, y, salt); }
__global__ void in_struct(Job job) { blend(job.x, job.y, job.salt); }
__global__ void lists(const unsigned* const* x, long long nx, unsigned** y, long long ny, int salt) {
    blend([&](long long i) { return x[1][i]; }, nx, [&](long long i) -> unsigned& { return y[0][i]; }, ny, salt);
}
"""


@functools.cache
def module():
    built = cudrv.module(_SOURCE, ["views", "in_struct", "lists"])
    built["views"].compile()  # in the global state, so that every other state shares the build
    return built


def part_for(form, array, view):
    """A DeviceArray can be strided too, for a view."""
    strided = form != "lists" and array.kind == "device" and view.layout != "swapped"
    return Part(array, view._replace(dtype="u4"), strided)


def _is_window(part):
    """Does it lie in resident memory, where a view takes it as it is?"""
    aligned = (each.covers(part.extent) and not (part.extent.low - each.low) % 4 for each in part.array.ranges())
    return part.truth.dtype.isnative and any(aligned) and not part.array.stranded


def call(world, form, x, y, stream, indirect):
    """False if it was refused, or ran out of memory."""
    salt, (real_x, real_y) = next(world.salts), (world.real(part, indirect) for part in (x, y))
    windows = form != "lists" and _is_window(x) and _is_window(y)
    refusable = not y.array.writeable or (call_may_be_refused(x, y) and not windows)
    # A window's gaps take room too, and so do the tables of the lists.
    needed = max(own_bytes(x, y), sum(chunks(part.extent.nbytes) for part in (x, y))) + chunks(1)
    with world.attempt(needed, refusable):
        if form == "lists":
            arguments = [None, cudrv.packed(real_x)], x.truth.size, [cudrv.packed(real_y)], y.truth.size, salt
        else:
            real_x, real_y = (each if each.ndim == 2 else each[None] for each in (real_x, real_y))
            arguments = (real_x, real_y, salt) if form == "views" else ({"x": real_x, "y": real_y, "salt": salt},)
        module()["in_struct" if form == "struct" else form].configure(1, 1, stream=stream)(*arguments)
        assert y.array.writeable, "a read-only array was taken for a written parameter"
        kernels.launch_on_host("update", x.truth, y.truth, salt)
        world.launched(y)
        return True
    return False


def assign(world, target, source):
    """One window of a DeviceArray into another, as far as both go."""
    count = min(target.truth.shape[0], source.truth.shape[0])
    if target.truth.ndim == source.truth.ndim and target.extent.low % 4 == source.extent.low % 4 == 0:
        with world.attempt(sum(2 * chunks(part.array.extent.nbytes) for part in (target, source))):
            world.real(target)[:count] = world.real(source)[:count]
            target.truth[:count] = np.array(source.truth[:count])
