import configparser
import shlex

import pytest

from cudrv._cli import info
from cudrv._compile import nvrtc, toolkit

COMPLETE = ("cuda_fp16.h", "cccl/cuda/std/version", "crt/mma.h", "curand_kernel.h")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes the headers of a wheel or a toolkit, on a machine that has no others."""
    wheels, roots = tmp_path / "nvidia", []
    monkeypatch.setattr(toolkit, "_wheel_roots", lambda: [str(wheels)])
    monkeypatch.setattr(toolkit, "_toolkit_roots", lambda: roots)

    def install(version, files, wheel=False):
        root = wheels / "cu13" if wheel else tmp_path / str(version)
        for name in files:
            (root / "include" / name).parent.mkdir(parents=True, exist_ok=True)
            (root / "include" / name).touch()
        (root / "include/cuda_runtime_api.h").write_text(f"#define CUDART_VERSION  {version}\n")
        if not wheel:
            roots.append(str(root))
        return str(root / "include")

    return install


def directories(tmp_path, major, minor):
    found = toolkit.header_directories(toolkit.Library(str(tmp_path / "lib/libnvrtc.so"), major, minor))
    return [directory for directory in found if directory.startswith(str(tmp_path))]


def test_headers_match_nvrtcs_version(install, tmp_path):
    install(13030, COMPLETE, wheel=True)
    install(12090, COMPLETE)
    matching = install(13000, COMPLETE)
    assert directories(tmp_path, 13, 0) == [matching, f"{matching}/cccl"]


def test_gaps_are_filled_only_from_the_same_major_version(install, tmp_path):
    wheel = install(13000, ["cuda_fp16.h", "curand_kernel.h"], wheel=True)
    install(12090, COMPLETE)
    assert directories(tmp_path, 13, 0) == [wheel]
    newer = install(13010, COMPLETE)
    assert directories(tmp_path, 13, 0) == [wheel, newer, f"{newer}/cccl"]


def test_the_files_tell_the_version_that_nvrtc_reports(needs_nvrtc):
    library = toolkit.find_nvrtc()
    assert (library.major, library.minor) == nvrtc.version()
    assert dict(info._nvrtc())["NVRTC"] == f"{library.major}.{library.minor}, {library.path}"


@pytest.mark.parametrize("major", [12, 13])
def test_the_advice_installs_what_the_extra_does(major, pytestconfig):
    setup = configparser.ConfigParser()
    setup.read(pytestconfig.rootpath / "setup.cfg")
    extra = setup["options.extras_require"][f"cu{major}"].split()
    assert shlex.split(toolkit.install_command(major)) == ["pip", "install", *extra]


def test_an_nvcc_in_none_of_the_usual_places_is_found_by_pathfinder(python, output, tmp_path):
    program = tmp_path / "elsewhere/bin/nvcc"
    program.parent.mkdir(parents=True)
    program.touch(0o755)
    script = f"""
    from cudrv._compile import toolkit
    toolkit._chosen_roots = toolkit._toolkit_roots = list
    os.environ.update(PATH="", CONDA_PREFIX={str(program.parent.parent)!r})
    print(toolkit.find_nvcc())
    """
    assert output(python(script)) == str(program)
