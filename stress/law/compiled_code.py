"""The step that launches a kernel which was linked from two files, or loaded from PTX."""

import functools

from hypothesis import strategies as st

import cudrv
from stress import kernels
from stress.law.model import own_bytes
from stress.machine import reached, step

# The compiler gives both files' string literals one private name, and the result is right only if each reads its own.
MAIN = r"""
__device__ void store(unsigned char* y, long long i, int scaled, int salt);
__global__ void linked(unsigned char* y, long long n, int salt) {
    for (long long i = threadIdx.x; i < n; i += blockDim.x) store(y, i, y[i] * "\3\3\3"[i % 3], salt);
}"""
OTHER = r"""
__device__ void store(unsigned char* y, long long i, int scaled, int salt) {
    y[i] = scaled + salt + i * (salt >> 8 | "\1\1\1"[i % 3]);
}"""
# Only its code shows that it writes.
DECLARATION = 'extern "C" __global__ void prebuilt(const void* y, long long n, int salt)'
BODY = """{
    unsigned char* bytes = (unsigned char*)y;
    for (long long i = threadIdx.x; i < n; i += blockDim.x) bytes[i] = bytes[i] * 3 + salt + i * (salt >> 8 | 1);
}"""


@functools.cache
def _kernel(form):
    if form == "linked":
        return cudrv.kernel(MAIN, link=[OTHER])
    return cudrv.kernel(cudrv.kernel(DECLARATION + BODY).ptx, declaration=DECLARATION + ";")


class CompiledCode:
    """For `LawMachine`."""

    @step(
        form=st.sampled_from(["linked", "prebuilt"]),
        pick=st.integers(0, 7),
        window=st.sampled_from(["whole", "front", "middle"]),
        launches=st.sampled_from([1, 3]),
    )
    def call_compiled_code(self, form, pick, window, launches):
        """What such a kernel writes is known only from its PTX, which did not come straight from the compiler."""
        world = self.world
        part = self.resident_bytes(pick, window)
        if not part.array.writeable or (world.check_host and form == "prebuilt"):  # it refuses a write through a cast
            return
        with world.attempt(own_bytes(part), part.cannot_travel()):
            for _ in range(launches):
                _kernel(form)[1, 2](world.real(part), part.nbytes, salt := next(world.salts))
                kernels.poke_on_host(part.truth, salt)
                world.launched(part)
                reached[f"{form} kernel"] += 1
            world.read(part)
