"""Copying between device arrays of which one is strided, with a kernel of our own."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from cudrv._call.execute import execute
from cudrv._call.work import Queue, Work
from cudrv._driver.launch import Launch, ParameterBuffer
from cudrv._residency.span import Span
from cudrv._runtime import Runtime
from cudrv._shape import Shape

_NAME = "cudrv_copy"
_THREADS = 256
_MOST_AXES = 40  # each is at least 2 long, so no device has room for more
_PARAMETERS = struct.Struct(f"=5Q{3 * _MOST_AXES}q")
_OFFSETS = (0, 8, 16, 24, 32, 40)


def _move(width: int) -> str:
    return f"""
    setp.eq.u64 %p, %width, {width};
    @%p ld.global.u{8 * width} %word, [%from];
    @%p st.global.u{8 * width} [%to], %word;"""


# A thread copies one word of `width` bytes. Each axis, fastest first, is a length and the two arrays' strides.
# Unless `times` is null, the first thread stores there the device's clock as it begins and as it ends.
_PTX = f"""
.version 7.0
.target sm_50
.address_size 64

.visible .entry {_NAME}(
    .param .u64 to, .param .u64 from, .param .u64 count, .param .u64 width, .param .u64 times,
    .param .align 8 .b8 axes[{24 * _MOST_AXES}]
)
{{
    .reg .pred %p, %timing;
    .reg .u32 %block, %thread;
    .reg .u64 %to, %from, %count, %width, %axis, %index, %length, %rest, %step, %word, %times, %began, %ended;
    ld.param.u64 %to, [to];
    ld.param.u64 %from, [from];
    ld.param.u64 %count, [count];
    ld.param.u64 %width, [width];
    ld.param.u64 %times, [times];
    mov.u32 %block, %ctaid.x;
    mov.u32 %thread, %tid.x;
    cvt.u64.u32 %index, %thread;
    mad.wide.u32 %index, %block, {_THREADS}, %index;
    setp.ge.u64 %p, %index, %count;
    @%p bra DONE;
    setp.eq.u64 %p, %index, 0;
    setp.ne.and.u64 %timing, %times, 0, %p;
    @%timing mov.u64 %began, %globaltimer;
    mov.u64 %axis, axes;
NEXT:
    setp.eq.u64 %p, %index, 0;
    @%p bra COPY;
    ld.param.u64 %length, [%axis];
    div.u64 %rest, %index, %length;
    mul.lo.u64 %length, %rest, %length;
    sub.u64 %index, %index, %length;
    ld.param.u64 %step, [%axis+8];
    mad.lo.u64 %to, %index, %step, %to;
    ld.param.u64 %step, [%axis+16];
    mad.lo.u64 %from, %index, %step, %from;
    mov.u64 %index, %rest;
    add.u64 %axis, %axis, 24;
    bra NEXT;
COPY:
    cvta.to.global.u64 %to, %to;
    cvta.to.global.u64 %from, %from;{"".join(map(_move, (1, 2, 4, 8)))}
    @!%timing bra DONE;
    mov.u64 %ended, %globaltimer;
    st.v2.u64 [%times], {{%began, %ended}};
DONE:
    ret;
}}
"""


class Operand(NamedTuple):
    span: Span
    first: int  # the offset in the span of the element whose indexes are all zero
    strides: Sequence[int]


def _launch(function: int, blocks: int) -> Launch:
    return Launch(
        "copy", function, ParameterBuffer(_OFFSETS, _PARAMETERS.size), Shape((blocks, 1, 1), (_THREADS, 1, 1))
    )


class WordCopier:
    """Makes launches of the copying kernel for contiguous 8-byte words, which may be in page-locked host memory."""

    def __init__(self, runtime: Runtime) -> None:
        self._launch = functools.cache(functools.partial(_launch, runtime.kernels.built_in(_NAME, _PTX)))

    def launch(self, to: int, start: int, nbytes: int, times: int) -> tuple[Launch, bytes]:
        """Unless `times` is 0, it is the address of two words for the nanoseconds at which the copy begins and ends."""
        count = nbytes // 8
        packed = struct.pack("=8Q", to, start, count, 8, times, count, 8, 8).ljust(_PARAMETERS.size, b"\0")
        return self._launch(-(-count // _THREADS)), packed


def copy(runtime: Runtime, shape: Sequence[int], itemsize: int, target: Operand, source: Operand) -> None:
    """Copy the elements of `source` to `target`. The two must not overlap."""
    function = runtime.kernels.built_in(_NAME, _PTX)
    axes = [axis for axis in zip(shape, target.strides, source.strides, strict=True) if axis[0] > 1]
    axes.sort(key=lambda axis: abs(axis[1]))  # so that neighbouring threads write neighbouring words

    def submit(pointers: list[int], queue: Queue) -> None:
        to, start = pointers[0] + target.first, pointers[1] + source.first
        width = math.gcd(8, itemsize, to, start, *(stride for axis in axes for stride in axis[1:]))
        count = math.prod(shape) * itemsize // width
        numbers = [itemsize // width, width, width] * (itemsize > width) + [each for axis in axes for each in axis]
        numbers += [0] * (3 * _MOST_AXES - len(numbers))
        queue.submit(_launch(function, -(-count // _THREADS)), _PARAMETERS.pack(to, start, count, width, 0, *numbers))

    execute(runtime.memory, Work("copy", [target.span, source.span], submit))
