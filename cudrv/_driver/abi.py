"""The part of libcuda's C interface that cudrv uses: constants, structs and one exact symbol per prototype.

This is the driver protocol. The real library and the simulator both provide `Library`.

Calling convention, which a Python implementation relies on: scalars, handles and addresses are passed as
Python ints; an output is passed as the ctypes object itself (ctypes takes its address), and so is a
string buffer. Every function returns a status. `cuLaunchKernelEx` has no argtypes, because they
double its cost. It gets `byref(LaunchConfig)`, `handle_reference(function)`, `byref` of a `c_void_p` array, and
None: a `byref` is the one kind of argument that ctypes need not convert. `cuGraphExecKernelNodeSetParams_v2` is
called as often, and likewise gets two `handle_reference`s and a `byref`.
"""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_ushort, c_void_p
from enum import IntEnum
from typing import Any, Protocol

from cudrv._compile.model import Target


class Status(IntEnum):
    """CUresult, less the CUDA_ERROR_ prefix."""

    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    DEINITIALIZED = 4
    DEVICE_UNAVAILABLE = 46
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    ECC_UNCORRECTABLE = 214
    NVLINK_UNCORRECTABLE = 220
    UNSUPPORTED_PTX_VERSION = 222
    CONTAINED = 226
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    LAUNCH_OUT_OF_RESOURCES = 701
    LAUNCH_TIMEOUT = 702
    CONTEXT_IS_DESTROYED = 709
    ASSERT = 710
    HOST_MEMORY_ALREADY_REGISTERED = 712
    HOST_MEMORY_NOT_REGISTERED = 713
    HARDWARE_STACK_ERROR = 714
    ILLEGAL_INSTRUCTION = 715
    MISALIGNED_ADDRESS = 716
    INVALID_ADDRESS_SPACE = 717
    INVALID_PC = 718
    LAUNCH_FAILED = 719
    COOPERATIVE_LAUNCH_TOO_LARGE = 720
    TENSOR_MEMORY_LEAK = 721
    NOT_SUPPORTED = 801
    MPS_CLIENT_TERMINATED = 810
    STREAM_CAPTURE_UNSUPPORTED = 900
    STREAM_CAPTURE_INVALIDATED = 901
    EXTERNAL_DEVICE = 911
    INVALID_CLUSTER_SIZE = 912
    UNKNOWN = 999


STICKY = frozenset(
    {
        Status.ECC_UNCORRECTABLE,
        Status.NVLINK_UNCORRECTABLE,
        Status.CONTAINED,
        Status.ILLEGAL_ADDRESS,
        Status.LAUNCH_TIMEOUT,
        Status.ASSERT,
        Status.HARDWARE_STACK_ERROR,
        Status.ILLEGAL_INSTRUCTION,
        Status.MISALIGNED_ADDRESS,
        Status.INVALID_ADDRESS_SPACE,
        Status.INVALID_PC,
        Status.LAUNCH_FAILED,
        Status.TENSOR_MEMORY_LEAK,
        Status.MPS_CLIENT_TERMINATED,
        Status.EXTERNAL_DEVICE,
    }
)


class DeviceAttribute(IntEnum):
    """CU_DEVICE_ATTRIBUTE_*"""

    MAX_THREADS_PER_BLOCK = 1
    MAX_BLOCK_DIM_X = 2
    MAX_BLOCK_DIM_Y = 3
    MAX_BLOCK_DIM_Z = 4
    MAX_GRID_DIM_X = 5
    MAX_GRID_DIM_Y = 6
    MAX_GRID_DIM_Z = 7
    MAX_SHARED_MEMORY_PER_BLOCK = 8
    WARP_SIZE = 10
    CLOCK_RATE = 13
    MULTIPROCESSOR_COUNT = 16
    MAXIMUM_TEXTURE1D_WIDTH = 21
    MAXIMUM_TEXTURE2D_WIDTH = 22
    MAXIMUM_TEXTURE2D_HEIGHT = 23
    MAXIMUM_TEXTURE3D_WIDTH = 24
    MAXIMUM_TEXTURE3D_HEIGHT = 25
    MAXIMUM_TEXTURE3D_DEPTH = 26
    COMPUTE_CAPABILITY_MAJOR = 75
    COMPUTE_CAPABILITY_MINOR = 76
    COOPERATIVE_LAUNCH = 95
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
    CLUSTER_LAUNCH = 120


class FunctionAttribute(IntEnum):
    """CU_FUNC_ATTRIBUTE_*"""

    MAX_THREADS_PER_BLOCK = 0
    SHARED_SIZE_BYTES = 1
    CONST_SIZE_BYTES = 2
    LOCAL_SIZE_BYTES = 3
    NUM_REGS = 4
    MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
    REQUIRED_CLUSTER_WIDTH = 11
    REQUIRED_CLUSTER_HEIGHT = 12
    REQUIRED_CLUSTER_DEPTH = 13


# These keep the header's names, by which the tests find them in cuda.bindings.
CU_LAUNCH_ATTRIBUTE_COOPERATIVE = 2
CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4
CU_LIMIT_MALLOC_HEAP_SIZE = 2
CU_MEMORYTYPE_HOST = 1
CU_MEMORYTYPE_DEVICE = 2
CU_MEMORYTYPE_ARRAY = 3
CU_RESOURCE_TYPE_ARRAY = 0
CU_TRSF_READ_AS_INTEGER = 1
CU_TRSF_NORMALIZED_COORDINATES = 2
CU_POINTER_ATTRIBUTE_CONTEXT = 1
CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11
CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12
CU_STREAM_NON_BLOCKING = 1
CU_STREAM_LEGACY = 1
CU_STREAM_PER_THREAD = 2
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_EVENT_DEFAULT = 0
CU_EVENT_DISABLE_TIMING = 2
CU_MEMHOSTALLOC_PORTABLE = 1
CU_MEMHOSTREGISTER_PORTABLE = 1
CU_MEMHOSTREGISTER_READ_ONLY = 8

# CUarray_format by dtype, and CUfilter_mode and CUaddress_mode in the order of their numbers.
TEXEL_FORMATS = {"float32": 32, "float16": 16, "int8": 8, "int16": 9, "int32": 10, "uint8": 1, "uint16": 2, "uint32": 3}
FILTER_MODES = ("nearest", "linear")
ADDRESS_MODES = ("wrap", "clamp", "mirror", "border")


class LaunchAttribute(ctypes.Structure):
    """CUlaunchAttribute. Both values that we set are plain unsigned words at the union's start."""

    _fields_ = (("id", c_int), ("pad", c_int), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig"""

    _fields_ = (
        ("gridDimX", c_uint),
        ("gridDimY", c_uint),
        ("gridDimZ", c_uint),
        ("blockDimX", c_uint),
        ("blockDimY", c_uint),
        ("blockDimZ", c_uint),
        ("sharedMemBytes", c_uint),
        ("hStream", c_void_p),
        ("attrs", POINTER(LaunchAttribute)),
        ("numAttrs", c_uint),
    )


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS"""

    _fields_ = (
        ("func", c_void_p),
        *((name, c_uint) for name, *_ in LaunchConfig._fields_[:7]),
        ("kernelParams", POINTER(c_void_p)),
        ("extra", c_void_p),
        ("kern", c_void_p),
        ("ctx", c_void_p),
    )


class MemsetNode(ctypes.Structure):
    """CUDA_MEMSET_NODE_PARAMS"""

    _fields_ = (
        ("dst", c_uint64),
        ("pitch", c_size_t),
        ("value", c_uint),
        ("elementSize", c_uint),
        ("width", c_size_t),
        ("height", c_size_t),
    )


class CopyEnd(ctypes.Structure):
    """The fields that CUDA_MEMCPY3D has for its source, and again for its destination."""

    _fields_ = (
        ("position", c_size_t * 4),
        ("memoryType", c_int),
        ("host", c_void_p),
        ("device", c_uint64),
        ("array", c_void_p),
        ("reserved", c_void_p),
        ("pitch", c_size_t),
        ("height", c_size_t),
    )


class CopyNode(ctypes.Structure):
    """CUDA_MEMCPY3D"""

    _fields_ = (
        ("src", CopyEnd),
        ("dst", CopyEnd),
        ("WidthInBytes", c_size_t),
        ("Height", c_size_t),
        ("Depth", c_size_t),
    )


class ArrayDescriptor(ctypes.Structure):
    """CUDA_ARRAY3D_DESCRIPTOR"""

    _fields_ = (
        ("Width", c_size_t),
        ("Height", c_size_t),
        ("Depth", c_size_t),
        ("Format", c_int),
        ("NumChannels", c_uint),
        ("Flags", c_uint),
    )


class ResourceDescriptor(ctypes.Structure):
    """CUDA_RESOURCE_DESC, with the one member of its union that we use."""

    _fields_ = (("resType", c_int), ("hArray", c_void_p), ("reserved", c_int * 30), ("flags", c_uint))


class TextureDescriptor(ctypes.Structure):
    """CUDA_TEXTURE_DESC. What follows the flags stays zero: the settings for mipmaps, and the border's colour."""

    _fields_ = (("addressMode", c_uint * 3), ("filterMode", c_int), ("flags", c_uint), ("unused", c_int * 21))


def handle_reference(handle: int) -> object:
    return ctypes.byref(ctypes.c_char.from_address(handle))


_handle, _device_ptr, _host_ptr = c_void_p, c_uint64, c_void_p
_out_int, _out_size, _out_handle = POINTER(c_int), POINTER(c_size_t), POINTER(c_void_p)
_new_node = (_out_handle, _handle, POINTER(_handle), c_size_t)  # the node, its graph, and the nodes that it follows

PROTOTYPES: dict[str, tuple[Any, ...] | None] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (_out_int,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (_out_int,),
    "cuDeviceGet": (_out_int, c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetUuid_v2": (c_char_p, c_int),
    "cuDeviceGetAttribute": (_out_int, c_int, c_int),
    "cuDeviceTotalMem_v2": (_out_size, c_int),
    "cuDevicePrimaryCtxRetain": (_out_handle, c_int),
    "cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuCtxGetCurrent": (_out_handle,),
    "cuCtxPushCurrent_v2": (_handle,),
    "cuCtxPopCurrent_v2": (_out_handle,),
    "cuCtxSynchronize": (),
    "cuCtxGetLimit": (_out_size, c_int),
    "cuCtxSetLimit": (c_int, c_size_t),
    "cuCtxRecordEvent": (_handle, _handle),
    "cuCtxWaitEvent": (_handle, _handle),
    "cuMemAlloc_v2": (POINTER(_device_ptr), c_size_t),
    "cuMemFree_v2": (_device_ptr,),
    "cuMemGetInfo_v2": (_out_size, _out_size),
    "cuMemHostAlloc": (_out_handle, c_size_t, c_uint),
    "cuMemFreeHost": (_host_ptr,),
    "cuMemHostRegister_v2": (_host_ptr, c_size_t, c_uint),
    "cuMemHostUnregister": (_host_ptr,),
    "cuMemcpyHtoDAsync_v2": (_device_ptr, _host_ptr, c_size_t, _handle),
    "cuMemcpyDtoHAsync_v2": (_host_ptr, _device_ptr, c_size_t, _handle),
    "cuMemcpyDtoDAsync_v2": (_device_ptr, _device_ptr, c_size_t, _handle),
    "cuMemcpyAsync": (_device_ptr, _device_ptr, c_size_t, _handle),  # only ever from host to host
    "cuMemsetD8Async": (_device_ptr, c_ubyte, c_size_t, _handle),
    "cuMemsetD16Async": (_device_ptr, c_ushort, c_size_t, _handle),
    "cuMemsetD32Async": (_device_ptr, c_uint, c_size_t, _handle),
    "cuPointerGetAttribute": (POINTER(c_uint64), c_int, _device_ptr),
    "cuArray3DCreate_v2": (_out_handle, POINTER(ArrayDescriptor)),
    "cuArrayDestroy": (_handle,),
    "cuMemcpy3DAsync_v2": (POINTER(CopyNode), _handle),
    "cuTexObjectCreate": (POINTER(c_uint64), POINTER(ResourceDescriptor), POINTER(TextureDescriptor), c_void_p),
    "cuTexObjectDestroy": (c_uint64,),
    "cuStreamCreate": (_out_handle, c_uint),
    "cuStreamDestroy_v2": (_handle,),
    "cuStreamQuery": (_handle,),
    "cuStreamSynchronize": (_handle,),
    "cuStreamWaitEvent": (_handle, _handle, c_uint),
    "cuStreamIsCapturing": (_handle, _out_int),
    "cuStreamBeginCapture_v2": (_handle, c_int),  # this and the next are for tests, which act as another library
    "cuStreamEndCapture": (_handle, _out_handle),
    "cuThreadExchangeStreamCaptureMode": (_out_int,),
    "cuGraphCreate": (_out_handle, c_uint),
    "cuGraphAddKernelNode_v2": (*_new_node, POINTER(KernelNode)),
    "cuGraphAddMemsetNode": (*_new_node, POINTER(MemsetNode), _handle),
    "cuGraphAddMemcpyNode": (*_new_node, POINTER(CopyNode), _handle),
    "cuGraphKernelNodeSetAttribute": (_handle, c_int, POINTER(c_uint)),
    "cuGraphInstantiateWithFlags": (_out_handle, _handle, c_uint64),
    "cuGraphExecKernelNodeSetParams_v2": None,
    "cuGraphLaunch": (_handle, _handle),
    "cuGraphDestroy": (_handle,),
    "cuGraphExecDestroy": (_handle,),
    "cuEventCreate": (_out_handle, c_uint),
    "cuEventDestroy_v2": (_handle,),
    "cuEventRecord": (_handle, _handle),
    "cuEventQuery": (_handle,),
    "cuEventSynchronize": (_handle,),  # for tests: the runtime polls, so that Ctrl-C works
    "cuEventElapsedTime": (POINTER(c_float), _handle, _handle),
    "cuModuleLoadData": (_out_handle, c_char_p),
    "cuModuleUnload": (_handle,),
    "cuModuleGetFunction": (_out_handle, _handle, c_char_p),
    "cuModuleGetGlobal_v2": (POINTER(_device_ptr), _out_size, _handle, c_char_p),
    "cuFuncGetAttribute": (_out_int, c_int, _handle),
    "cuFuncSetAttribute": (_handle, c_int, c_int),
    "cuOccupancyMaxPotentialBlockSize": (_out_int, _out_int, _handle, c_void_p, c_size_t, c_int),
    "cuOccupancyMaxActiveBlocksPerMultiprocessor": (_out_int, _handle, c_int, c_size_t),
    "cuLaunchKernelEx": None,
}
OPTIONAL = frozenset({"cuCtxRecordEvent", "cuCtxWaitEvent"})  # drivers before 12.5 lack them


class Library(Protocol):
    """libcuda, or something that behaves like it."""

    def function(self, symbol: str) -> Callable[..., int] | None:
        """The function for a key of PROTOTYPES, or None if this library lacks it."""

    def target(self, capability: tuple[int, int], driver_version: int) -> Target:
        """What builds images that this library can load on such a device."""
