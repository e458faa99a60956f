"""Every example checks its own result, and says "Matches" only afterwards."""

import json
import re
import shlex
from importlib.util import find_spec

import pytest


def needs(*modules):
    missing = [module for module in modules if find_spec(module) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("heat.py", r"Matches NumPy after 40 launches, 3 uploads"),
        ("calibrate.py", r"Matches NumPy.* with [1-9]\d* evictions"),
        ("conjugate_gradient.py", r"Matches NumPy: 400 unknowns"),
        pytest.param("smooth_volume.py", r"Matches SciPy.* in \d\d tiles", marks=needs("h5py", "scipy", "tqdm")),
        pytest.param("histogram/over_dask.py", r"16000 uint8.*\n.*16000 float32", marks=needs("distributed")),
        pytest.param("torch_swiglu.py", r"Matches PyTorch and passes gradcheck", marks=needs("torch")),
        pytest.param("memory_table.py", r"Matches NumPy: 20 arrays shared 1 device block", marks=pytest.mark.gpu),
    ],
)
def test_script(interpreter, root, script, expected):
    result = interpreter(root / "examples" / script, "--small")
    assert result.returncode == 0, result.stderr
    assert re.search(expected, result.stdout), result.stdout


def test_the_embedded_histogram_is_what_its_documented_command_makes(interpreter, root):
    directory = root / "examples" / "histogram"
    text = (directory / "over_dask.py").read_text().replace("\\\n", "")
    words = shlex.split(re.search(r"^ +(cudrv embed .*)$", text, re.MULTILINE)[1])
    words = [directory / word if word.endswith((".cu", ".py")) else word for word in words]
    result = interpreter("-m", *words, "--check")
    assert result.returncode == 0, result.stderr


def test_the_notebook_is_saved_executed_and_names_no_directory(root):
    cells = json.loads((root / "examples" / "heat.ipynb").read_text())["cells"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell["outputs"]]
    assert [output.get("data", {}).pop("image/png", None) is not None for output in outputs].count(True) == 1
    assert not re.search(r"/\w+/\w+", json.dumps(outputs))


@needs("nbclient", "ipykernel", "matplotlib")
def test_the_notebook_runs(interpreter, root, tmp_path):
    source = (
        "import sys, nbclient, nbformat\n"
        "notebook = nbclient.execute(nbformat.read(sys.argv[1], 4))\n"
        "print(notebook.cells[-1].outputs[0].text)"
    )
    # Without the user's own kernels, "python3" means this interpreter.
    own = {"JUPYTER_DATA_DIR": tmp_path, "JUPYTER_PATH": None, "IPYTHONDIR": tmp_path, "MPLBACKEND": None}
    result = interpreter("-c", source, root / "examples" / "heat.ipynb", **own)
    assert result.returncode == 0, result.stderr
    assert "Matches NumPy after 200 launches" in result.stdout


def test_every_example_is_listed(root):
    directory = root / "examples"
    listed = set(re.findall(r"\]\((.+?)\)", (directory / "README.md").read_text()))
    files = [file for file in directory.rglob("*") if file.suffix in (".py", ".ipynb")]
    assert listed == {str(file.relative_to(directory)) for file in files if not file.stem.endswith("_kernels")}
