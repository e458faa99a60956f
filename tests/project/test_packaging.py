"""The package as it is installed. Nothing is downloaded: the build tools and dependencies are this environment's."""

import email
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pip(action, *arguments):
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check")
    return run(sys.executable, "-m", "pip", action, *offline, *arguments)


@pytest.fixture
def source(root, tmp_path):
    """A copy, since a build writes into its source tree."""
    copy = tmp_path / "source"
    shutil.copytree(root / "cudrv", copy / "cudrv", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(root / name, copy)
    return copy


def check_installed(requirement, source, root):
    site = source.with_name("site")
    pip("install", "--no-compile", "--target", site, requirement)
    shutil.rmtree(source)
    others = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if Path(path).resolve() != root]
    options = {"cwd": site.parent, "env": os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *others])}}
    assert str(site / "cudrv") in run(site / "bin" / "cudrv", "info", **options)
    assert "matches NumPy's" in run(site / "bin" / "cudrv", "demo", "--size", "32", **options)


def test_the_wheel_is_complete_and_runs(source, root, tmp_path):
    files = {str(file.relative_to(source)) for file in (source / "cudrv").rglob("*") if file.is_file()}
    assert {"cudrv/py.typed", "cudrv/_sim/executor/workers.cpp", "cudrv/_sim/include/threads.h"} <= files
    pip("wheel", "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("cudrv-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        about = {Path(name).name: name for name in archive.namelist() if ".dist-info/" in name}
        assert set(archive.namelist()) - set(about.values()) == files
        metadata = email.message_from_bytes(archive.read(about["METADATA"]))
    assert "LICENSE" in about
    required = [re.match(r"[\w-]+", line)[0] for line in metadata.get_all("Requires-Dist") if "extra" not in line]
    expected = ["charset-normalizer", "cuda-bindings", "cuda-pathfinder", "numpy", "pyelftools", "xxhash"]
    assert sorted(required) == expected
    check_installed(wheel, source, root)


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_it_installs_from_a_git_url(source, root):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for step in (("init",), ("add", "."), ("commit", "-m", "Copy the package")):
        run(*git, *step, cwd=source, env=environment)
    check_installed(f"git+{source.as_uri()}", source, root)
