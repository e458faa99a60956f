"""What cudrv loads, and what it says when something that it needs is not there."""

import re

import pytest

FIRST_CALL = """
import numpy as np, cudrv
x = np.zeros(4, np.float32)
try:
    {call}
except Exception as error:
    print(type(error).__name__, error)
assert x.flags.writeable and not x.any()
"""
KERNEL = 'cudrv.kernel("__global__ void one(float* x) { x[0] = 1; }", "one")'


@pytest.fixture
def failure(interpreter, tmp_path):
    def message(call, prelude="", **variables):
        source = prelude + FIRST_CALL.format(call=call)
        result = interpreter("-c", source, CUDRV_CACHE_DIR=tmp_path / "cache", **variables)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    return message


def test_import_loads_no_driver_and_no_other_library(interpreter):
    source = (
        "import sys, numpy\n"
        "before = set(sys.modules)\n"
        "import cudrv\n"
        "loaded = set(sys.modules) - before\n"
        "print(*sorted({name.partition('.')[0] for name in loaded} - sys.stdlib_module_names - {'numpy'}))\n"
        "print('cudrv._sim' in loaded, any(name in open('/proc/self/maps').read() for name in ('libcuda', 'nvrtc')))"
    )
    result = interpreter("-c", source, CUDRV_DEVICE="not even a device")
    assert result.stdout.splitlines() == ["cudrv", "False False"], result.stderr


def test_defining_a_kernel_imports_none_of_the_runtime(interpreter):
    source = f"import sys, cudrv; {KERNEL}; print({{'cudrv.state', 'cudrv._driver', 'json'}} & set(sys.modules))"
    assert interpreter("-c", source).stdout == "set()\n"


@pytest.mark.gpu
def test_the_head_start_keeps_no_context_of_its_own(interpreter):
    source = f"""
import ctypes, cudrv
{KERNEL}[1, 1]
state, flags, active = cudrv.state.get_state(), ctypes.c_uint(), ctypes.c_int()
state.close()
ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(state.device.ordinal, ctypes.byref(flags), ctypes.byref(active))
print(active.value)
"""
    assert interpreter("-c", source).stdout == "0\n"


def test_no_driver(failure, no_driver):
    message = failure(f"{KERNEL}[1, 1](x)", no_driver, CUDRV_DEVICE=None)
    assert re.match("NoDeviceError .*driver could not be loaded.*Install the driver.*CUDRV_DEVICE=sim", message)


@pytest.mark.gpu
def test_no_visible_gpu(failure):
    message = failure(f"{KERNEL}[1, 1](x)", CUDA_VISIBLE_DEVICES="")
    assert re.match("NoDeviceError .*CUDA_VISIBLE_DEVICES.*CUDRV_DEVICE=sim", message)


def test_no_nvrtc(failure, no_nvrtc):
    message = failure(f"{KERNEL}.compile('sm_90')", no_nvrtc)
    assert re.match(
        "CompileError NVRTC was not found.*pip install .*cuda-toolkit.*\n.*pip install .*nvrtc-cu12", message
    )


def test_no_nvrtc_for_the_simulator(failure, no_nvrtc):
    message = failure(f"{KERNEL}[1, 1](x)", no_nvrtc, CUDRV_DEVICE="sim")
    assert re.match("CompileError The simulator runs the PTX.*embedded module. NVRTC was not found.*pip", message)


@pytest.mark.parametrize("variables", [{"PATH": "", "CXX": None}, {"CXX": "absent++"}])
def test_no_host_compiler_for_the_simulator(failure, variables):
    message = failure(f"{KERNEL}[1, 1](x)", CUDRV_DEVICE="sim", **variables)
    assert re.match(r"CompileError The simulator needs a C\+\+ compiler.*apt install g\+\+.*CXX", message)


def test_a_python_built_for_an_old_c_library(failure):
    """As conda's is."""
    prelude = """
import os
def posix_spawn(*arguments, setsid=False, real=os.posix_spawn, **options):
    if setsid:
        raise NotImplementedError("posix_spawn: setsid unavailable on this platform")
    return real(*arguments, **options)
os.posix_spawn = posix_spawn
vars(os).pop("memfd_create", None)
"""
    assert failure(f"y = x.copy(); {KERNEL}[1, 1](y); print(y[0])", prelude, CUDRV_DEVICE="sim") == "1.0\n"


def test_no_dask(failure):
    message = failure("import cudrv.dask", "import sys; sys.modules['distributed'] = None")
    assert re.match(r"ImportError .*pip install 'dask\[distributed\]'", message)
