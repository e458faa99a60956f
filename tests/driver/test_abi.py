"""Our constants, struct layouts and symbols, against cuda.bindings."""

import ctypes
import re
from pathlib import Path

import pytest
from cuda.bindings import driver as reference

from cudrv._driver import abi, libcuda


@pytest.mark.parametrize(
    ("ours", "theirs", "prefix"),
    [
        (abi.Status, reference.CUresult, "CUDA_ERROR_"),
        (abi.DeviceAttribute, reference.CUdevice_attribute, "CU_DEVICE_ATTRIBUTE_"),
        (abi.FunctionAttribute, reference.CUfunction_attribute, "CU_FUNC_ATTRIBUTE_"),
    ],
)
def test_enums(ours, theirs, prefix):
    for member in ours:
        name = "CUDA_SUCCESS" if member.name == "SUCCESS" else prefix + member.name
        assert member == int(getattr(theirs, name)), name


def test_constants():
    homes = [
        reference,
        reference.CUlaunchAttributeID,
        reference.CUpointer_attribute,
        reference.CUstream_flags,
        reference.CUstreamCaptureMode,
        reference.CUevent_flags,
        reference.CUmemorytype,
        reference.CUlimit,
        reference.CUresourcetype,
    ]
    ours = {name: value for name, value in vars(abi).items() if name.startswith("CU_")}
    theirs = {name: int(getattr(home, name)) for name in ours for home in homes if hasattr(home, name)}
    assert ours
    assert ours == theirs


def test_launch_config_layout():
    theirs = reference.CUlaunchConfig()
    numbers = {name: 100 + index for index, (name, _) in enumerate(abi.LaunchConfig._fields_) if "Dim" in name}
    numbers |= {"sharedMemBytes": 77, "numAttrs": 2}
    for name, value in numbers.items():
        setattr(theirs, name, value)
    theirs.hStream = reference.CUstream(0x1122334455667788)
    cooperative, cluster = reference.CUlaunchAttribute(), reference.CUlaunchAttribute()
    cooperative.id = reference.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
    cooperative.value.cooperative = 1
    cluster.id = reference.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = 2, 3, 4
    theirs.attrs = [cooperative, cluster]

    ours = abi.LaunchConfig.from_address(theirs.getPtr())
    assert {name: getattr(ours, name) for name in numbers} == numbers
    assert ours.hStream == 0x1122334455667788
    assert (ours.attrs[0].id, ours.attrs[0].value[0]) == (abi.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1)
    # The second one also proves the size of an attribute.
    assert (ours.attrs[1].id, ours.attrs[1].value[:3]) == (abi.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, [2, 3, 4])


def test_node_layouts():
    kernel, memset, copy = (
        reference.CUDA_KERNEL_NODE_PARAMS(),
        reference.CUDA_MEMSET_NODE_PARAMS(),
        reference.CUDA_MEMCPY3D(),
    )
    kernel.gridDimY, kernel.sharedMemBytes, kernel.ctx = 1, 2, reference.CUcontext(3)
    memset.dst, memset.value, memset.elementSize, memset.width, memset.height = reference.CUdeviceptr(1), 2, 3, 4, 5
    copy.srcDevice, copy.dstDevice, copy.WidthInBytes, copy.Depth = (
        reference.CUdeviceptr(1),
        reference.CUdeviceptr(2),
        3,
        4,
    )
    copy.dstMemoryType = reference.CUmemorytype.CU_MEMORYTYPE_DEVICE
    ours = abi.KernelNode.from_address(kernel.getPtr())
    assert (ours.gridDimY, ours.sharedMemBytes, ours.ctx) == (1, 2, 3)
    ours = abi.MemsetNode.from_address(memset.getPtr())
    assert (ours.dst, ours.value, ours.elementSize, ours.width, ours.height) == (1, 2, 3, 4, 5)
    ours = abi.CopyNode.from_address(copy.getPtr())
    assert (ours.src.device, ours.dst.device, ours.WidthInBytes, ours.Depth, ours.dst.memoryType) == (1, 2, 3, 4, 2)


def test_texture_layouts():
    array, resource, sampling, copy = (
        reference.CUDA_ARRAY3D_DESCRIPTOR(),
        reference.CUDA_RESOURCE_DESC(),
        reference.CUDA_TEXTURE_DESC(),
        reference.CUDA_MEMCPY3D(),
    )
    array.Width, array.Height, array.Depth, array.NumChannels, array.Flags = 1, 2, 3, 4, 5
    ours = abi.ArrayDescriptor.from_address(array.getPtr())
    assert (ours.Width, ours.Height, ours.Depth, ours.NumChannels, ours.Flags) == (1, 2, 3, 4, 5)
    kinds = {"uint": "UNSIGNED_INT", "int": "SIGNED_INT", "float32": "FLOAT", "float16": "HALF"}
    for name, number in abi.TEXEL_FORMATS.items():
        kind = kinds.get(name) or re.sub("[a-z]+", lambda found: kinds[found[0]], name)
        array.Format = getattr(reference.CUarray_format, f"CU_AD_FORMAT_{kind}")
        assert ours.Format == number, name

    resource.resType, resource.res.array.hArray, resource.flags = reference.CUresourcetype(2), reference.CUarray(6), 7
    ours = abi.ResourceDescriptor.from_address(resource.getPtr())
    assert (ours.resType, ours.hArray, ours.flags) == (2, 6, 7)

    sampling.addressMode = [
        getattr(reference.CUaddress_mode, f"CU_TR_ADDRESS_MODE_{x}") for x in ("MIRROR", "CLAMP", "BORDER")
    ]
    sampling.filterMode, sampling.flags = reference.CUfilter_mode.CU_TR_FILTER_MODE_LINEAR, 8
    sampling.borderColor = [0, 0, 0, 1]
    ours = abi.TextureDescriptor.from_address(sampling.getPtr())
    assert [abi.ADDRESS_MODES[mode] for mode in ours.addressMode] == ["mirror", "clamp", "border"]
    assert (abi.FILTER_MODES[ours.filterMode], ours.flags) == ("linear", 8)
    assert ours.unused[-13] != 0  # twelve reserved words follow the colour, so this proves the size

    copy.srcHost, copy.srcPitch, copy.srcHeight, copy.dstArray = 1, 2, 3, reference.CUarray(4)
    ours = abi.CopyNode.from_address(copy.getPtr())
    assert (ours.src.host, ours.src.pitch, ours.src.height, ours.dst.array) == (1, 2, 3, 4)


def test_prototypes_match_the_header():
    from cuda import pathfinder

    directory = pathfinder.find_nvidia_header_directory("cudart")
    if directory is None:
        pytest.skip("cuda.h is not installed")
    header = re.sub(r"/\*.*?\*/", "", (Path(directory) / "cuda.h").read_text(), flags=re.DOTALL)
    narrow = {"unsigned char": 1, "unsigned short": 2}
    handles = r"deviceptr|context|stream|event|module|function|array|texObject|graph(Exec|Node)?|occupancy\w*"
    wide = rf"\*|size_t|long long|CU({handles})\b"
    for symbol, argtypes in abi.PROTOTYPES.items():
        name = symbol.removesuffix("_v2")
        if symbol == "cuDeviceGetUuid_v2":  # CUDA 12 declares it beside the older one, with no macro
            assert symbol in header
        elif symbol != name:
            assert re.search(rf"#define {name}\s+(\w+\()?{symbol}\b", header), symbol
        elif name != "cuEventElapsedTime":  # its _v2 came with 12.8, and has the same arguments
            assert not re.search(rf"#define {name}\s+(\w+\()?{name}_v\d", header), symbol
        name = "cuGraphInstantiate" if name == "cuGraphInstantiateWithFlags" else name  # declared through its macro
        declared = re.search(rf"CUresult\s+(?:CUDAAPI\s+)?{name}\s*\((.*?)\);", header, re.DOTALL)[1]
        parameters = [] if declared == "void" else declared.split(",")
        sizes = [
            8 if re.search(wide, text) else next((size for kind, size in narrow.items() if kind in text), 4)
            for text in parameters
        ]
        assert sizes == ([8] * len(sizes) if argtypes is None else [ctypes.sizeof(kind) for kind in argtypes]), symbol


@pytest.mark.gpu
def test_the_driver_exports_every_symbol():
    assert [symbol for symbol in abi.PROTOTYPES.keys() - abi.OPTIONAL if libcuda.load().function(symbol) is None] == []
