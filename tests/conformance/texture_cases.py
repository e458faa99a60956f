"""Samples textures and accesses surfaces, which are made through the driver on a GPU."""

import functools
from itertools import product

import numpy as np
from cuda.bindings import driver
from instruction_runner import hashes, inputs

import cudrv
from cudrv._sim import Texture

SOURCE = """
typedef unsigned long long Object;
__global__ void sample(Object t, int kind, const float4* at, float4* out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float4 p = at[i];
    if (kind == 0) out[i] = tex1D<float4>(t, p.x);
    if (kind == 1 || kind == 10) out[i] = tex2D<float4>(t, p.x, p.y);
    if (kind == 2) out[i] = tex3D<float4>(t, p.x, p.y, p.z);
    if (kind == 3) out[i] = tex1DLayered<float4>(t, p.x, i % 7);
    if (kind == 4) out[i] = tex2DLayered<float4>(t, p.x, p.y, i % 7);
    if (kind == 5) out[i] = texCubemap<float4>(t, p.x - .5f, p.y - .5f, p.z - .5f);
    if (kind == 6) out[i] = texCubemapLayered<float4>(t, p.x - .5f, p.y - .5f, p.z - .5f, i % 2);
    if (kind == 7) out[i] = tex1Dfetch<float4>(t, i % 20 - 5);
    if (kind == 8) out[i] = tex2DLod<float4>(t, p.x, p.y, p.z);
    if (kind == 9)
        asm("tex.grad.2d.v4.f32.f32 {%0, %1, %2, %3}, [%4, {%5, %6}], {%7, %8}, {%8, %7};"
            : "=f"(out[i].x), "=f"(out[i].y), "=f"(out[i].z), "=f"(out[i].w)
            : "l"(t), "f"(p.x), "f"(p.y), "f"(p.z), "f"(p.w));
}
__global__ void store(Object s, int kind) {
    int x = threadIdx.x - 2, y = threadIdx.y - 1, z = threadIdx.z - 1;
    ushort2 v = make_ushort2(100 * z + 10 * y + x, 7);
    if (kind == 0 && !y && !z) surf1Dwrite(v, s, 4 * x, cudaBoundaryModeZero);
    if (kind == 1 && !z) surf2Dwrite(v, s, 4 * x, y, cudaBoundaryModeZero);
    if (kind == 2) surf3Dwrite(v, s, 4 * x, y, z, cudaBoundaryModeZero);
    if (kind == 4 && z >= 0 && z < 3) surf2DLayeredwrite(v, s, 4 * x, y, z, cudaBoundaryModeZero);
}
template <cudaSurfaceBoundaryMode mode> __global__ void load(Object s, int kind, int* out) {
    int x = threadIdx.x - 2, y = threadIdx.y - 1, z = threadIdx.z - 1;
    out += (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    if (kind == 0) *out = surf1Dread<int>(s, 4 * x, mode);
    if (kind == 1) *out = surf2Dread<int>(s, 4 * x, y, mode);
    if (kind == 2) *out = surf3Dread<int>(s, 4 * x, y, z, mode);
    if (kind == 4 && z >= 0 && z < 3) *out = surf2DLayeredread<int>(s, 4 * x, y, z, mode);
}
"""
LOADS = ["load<cudaBoundaryModeZero>", "load<cudaBoundaryModeClamp>"]
COUNT = 4096
# The texels' shape, the array's height and depth as the driver wants them, and its flags.
GEOMETRIES = {
    "1d": ((1, 1, 7), 0, 0, 0),
    "2d": ((1, 5, 7), 5, 0, 0),
    "3d": ((3, 5, 7), 5, 3, 0),
    "layered 1d": ((3, 1, 7), 0, 3, driver.CUDA_ARRAY3D_LAYERED),
    "layered 2d": ((3, 5, 7), 5, 3, driver.CUDA_ARRAY3D_LAYERED),
    "cube": ((6, 4, 4), 4, 6, driver.CUDA_ARRAY3D_CUBEMAP),
    "layered cube": ((12, 4, 4), 4, 12, driver.CUDA_ARRAY3D_CUBEMAP | driver.CUDA_ARRAY3D_LAYERED),
    "buffer": ((1, 1, 7), 0, 0, 0),
    "2d with a level": ((1, 5, 7), 5, 0, 0),
    "2d with gradients": ((1, 5, 7), 5, 0, 0),
    "large 2d": ((1, 37, 20011), 37, 0, 0),
}
_FORMATS = {"u1": 1, "u2": 2, "u4": 3, "i1": 8, "i2": 9, "i4": 10, "f2": 16, "f4": 32}


@functools.cache
def kernels():
    return cudrv.module(SOURCE, ["sample", "store", *LOADS])


def _call(function, *arguments):
    status, *results = function(*arguments)
    assert not status, (function, status)
    return results[0] if results else None


def _resource(geometry, texels, flags):
    """These few bytes last until the process ends."""
    depth, height, width, channels = texels.shape
    element = driver.CUarray_format(_FORMATS[texels.dtype.str[1:]])
    resource = driver.CUDA_RESOURCE_DESC()
    if geometry == "buffer":
        pointer = _call(driver.cuMemAlloc, texels.nbytes)
        _call(driver.cuMemcpyHtoD, pointer, texels.ctypes.data, texels.nbytes)
        resource.resType, linear = driver.CUresourcetype.CU_RESOURCE_TYPE_LINEAR, resource.res.linear
        linear.devPtr, linear.format, linear.numChannels, linear.sizeInBytes = pointer, element, channels, texels.nbytes
        return resource
    shape, copy = driver.CUDA_ARRAY3D_DESCRIPTOR(), driver.CUDA_MEMCPY3D()
    shape.Width, shape.Format, shape.NumChannels = width, element, channels
    shape.Height, shape.Depth = GEOMETRIES[geometry][1:3]
    shape.Flags = GEOMETRIES[geometry][3] | flags
    array = _call(driver.cuArray3DCreate, shape)
    copy.srcMemoryType, copy.srcHost = driver.CUmemorytype.CU_MEMORYTYPE_HOST, texels.ctypes.data
    copy.dstMemoryType, copy.dstArray = driver.CUmemorytype.CU_MEMORYTYPE_ARRAY, array
    copy.srcPitch = copy.WidthInBytes = texels[0, 0].nbytes
    copy.srcHeight, copy.Height, copy.Depth = height, height, depth
    _call(driver.cuMemcpy3D, copy)
    resource.resType, resource.res.array.hArray = driver.CUresourcetype.CU_RESOURCE_TYPE_ARRAY, array
    return resource


def _make(geometry, texels, surface=False, filter="nearest", address="clamp", normalized=False, unit_range=False):
    """A handle, and what keeps it valid."""
    if cudrv.device().name == "cudrv simulator":
        texture = Texture(texels, filter, address, normalized, unit_range)
        return texture.handle, texture
    device = _call(driver.cuDeviceGet, cudrv.device().ordinal)
    _call(driver.cuCtxPushCurrent, _call(driver.cuDevicePrimaryCtxRetain, device))
    try:
        resource = _resource(geometry, texels, driver.CUDA_ARRAY3D_SURFACE_LDST * surface)
        _call(driver.cuCtxSynchronize)
        if surface:
            return int(_call(driver.cuSurfObjectCreate, resource)), None
        settings = driver.CUDA_TEXTURE_DESC()
        settings.addressMode = [driver.CUaddress_mode(["wrap", "clamp", "mirror", "border"].index(address))] * 3
        settings.filterMode = driver.CUfilter_mode(int(filter == "linear"))
        settings.flags = driver.CU_TRSF_NORMALIZED_COORDINATES * normalized
        settings.flags |= driver.CU_TRSF_READ_AS_INTEGER * (texels.dtype.kind != "f" and not unit_range)
        return int(_call(driver.cuTexObjectCreate, resource, settings, None)), None
    finally:
        _call(driver.cuCtxPopCurrent)
        _call(driver.cuDevicePrimaryCtxRelease, device)


def texels_for(geometry, dtype, channels):
    shape = (*GEOMETRIES[geometry][0], channels)
    bits = np.resize(hashes("texels"), shape)
    return (bits / 2.0**63 - 1).astype(dtype) if dtype[0] == "f" else bits.astype(dtype)


def positions(geometry, normalized):
    """From well before the texture to well after it. Half are multiples of a 1024th, which tests the rounding."""
    at = np.array([hashes("position", axis) / 2.0**64 * 3 - 1 for axis in range(4)]).T
    if not normalized:
        at[:, :3] *= GEOMETRIES[geometry][0][::-1]
    at[: COUNT // 2] = np.round(at[: COUNT // 2] * 1024) / 1024
    return np.ascontiguousarray(at, np.float32)


def sample(geometry, texels, at, **settings):
    handle, owner = _make(geometry, texels, **settings)
    out = np.zeros_like(at)
    kernels()["sample"][len(at) // 128, 128](handle, list(GEOMETRIES).index(geometry), at, out)
    del owner
    return out


def _sampled(geometry, dtype="f4", channels=4, **settings):
    at = positions(geometry, settings.get("normalized"))
    return sample(geometry, texels_for(geometry, dtype, channels), at, **settings)


def _filter_edge_values(dtype):
    texels = np.resize(inputs(f"f{8 * np.dtype(dtype).itemsize}", 2), (1, 5, 7, 4)).astype(f"u{dtype[1]}").view(dtype)
    return sample("2d", texels, positions("2d", True), filter="linear", address="wrap", normalized=True)


def _through_surface(geometry):
    handle, owner = _make(geometry, texels_for(geometry, "u4", 1), surface=True)
    kind, out = list(GEOMETRIES).index(geometry), np.zeros((2, 5 * 7 * 11), np.int32)
    kernels()["store"][1, (11, 7, 5)](handle, kind)
    cudrv.synchronize()
    for name, row in zip(LOADS, out, strict=True):
        kernels()[name][1, (11, 7, 5)](handle, kind, row)
    del owner
    return out


def _cases():
    plain = product(("1d", "2d", "3d"), ("wrap", "clamp", "mirror", "border"), (False, True))
    for (geometry, address, normalized), filter in product(plain, ("nearest", "linear")):
        yield geometry, {"filter": filter, "address": address, "normalized": normalized}
    for geometry, filter in product(list(GEOMETRIES)[3:], ("nearest", "linear")):
        if (geometry, filter) != ("buffer", "linear"):
            yield geometry, {"filter": filter, "normalized": geometry != "buffer"}
    for dtype, channels in zip(_FORMATS, (1, 2, 4, 4, 1, 2, 2, 1), strict=True):
        yield "2d", {"dtype": dtype, "channels": channels}
    for dtype, filter in product(("u1", "i1", "u2", "i2", "f2"), ("nearest", "linear")):
        if (dtype, filter) != ("i1", "linear"):
            yield "2d", {"dtype": dtype, "filter": filter, "unit_range": dtype != "f2"}


TEXTURES = {
    **{
        " ".join(["tex", geometry, *(f"{key}={value}" for key, value in settings.items())]): functools.partial(
            _sampled, geometry, **settings
        )
        for geometry, settings in _cases()
    },
    **{f"tex of edge values in {dtype}": functools.partial(_filter_edge_values, dtype) for dtype in ("f2", "f4")},
    **{f"suld sust {each}": functools.partial(_through_surface, each) for each in ("1d", "2d", "3d", "layered 2d")},
}
