import codecs
import pickle
import shutil
from pathlib import Path

import pytest

from cudrv._compile.cuda import CudaTarget
from cudrv._compile.inputs import from_source
from cudrv._errors import CompileError

KERNEL = "__global__ void k(Real* x) {}\n"
SM_90 = CudaTarget("sm_90")


def element(program):
    return program.start(SM_90).wait().kernels["k"].signature[0].element.name


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"options": "-O3"}, TypeError, r"options=\['-O3'\]"),
        ({"options": "-DA=1 -DB=2"}, TypeError, r"options=\['-DA=1', '-DB=2'\]"),
        ({"options": [3]}, TypeError, "must be strings"),
        ({"options": None}, TypeError, "must be a list"),
        ({"options": ["-I"]}, ValueError, "needs a path"),
        ({"include_dirs": "inc"}, TypeError, "include_dirs must be a list"),
        ({"include_dirs": [__file__]}, ValueError, "Give the directory"),
        ({"compiler": "nvc"}, ValueError, "Did you mean nvcc"),
        ({"source": "kernels/axpy.cu"}, ValueError, r"Path\('kernels/axpy.cu'\)"),
        ({"source": Path("nowhere.cu")}, FileNotFoundError, "nowhere.cu"),
        ({"source": Path(__file__).parent}, IsADirectoryError, "Cannot read the kernel source"),
        ({"source": KERNEL.encode()}, TypeError, "not bytes"),
        ({"source": "a;\0"}, ValueError, "NUL"),
        ({"names": "k"}, TypeError, r"names=\['k'\]"),
        ({"names": []}, ValueError, "at least one"),
        ({"names": [KERNEL]}, ValueError, "not a kernel's name"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        from_source(**{"source": KERNEL, "names": ["k"], **arguments})


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: text.encode("utf-32-le"),
        lambda text: text.encode("utf-32-be"),
        lambda text: text.encode("latin-1"),
    ],
)
def test_files_as_people_save_them(tmp_path, encode):
    source, header = f'#include "real.h"\n// café\n{KERNEL}', "// naïve\ntypedef float Real;\n"
    (tmp_path / "k.cu").write_bytes(encode(source))
    (tmp_path / "real.h").write_bytes(encode(header))
    request = from_source(tmp_path / "k.cu", ["k"]).request
    assert (request.source, request.headers) == (source, ((str(tmp_path / "real.h"), header),))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_wide_file_with_no_mark_may_be_mostly_other_scripts(tmp_path, encoding):
    source = f"// {'向量の和😀' * 40}\n{KERNEL}"
    (tmp_path / "k.cu").write_bytes(source.encode(encoding))
    assert from_source(tmp_path / "k.cu", ["k"]).request.source == source


@pytest.mark.parametrize(
    ("line", "reached", "certain"),
    [
        ('  #  include /* why */ "a.h" // note', True, True),
        ('/* two\nlines */ #include \\\n "a.h"', True, True),
        ('#if __has_include("a.h")\n#endif', True, True),
        ('\f#include "a.h"', True, True),
        ('\v#\finclude\v"a.h"', True, True),
        ('%:include "a.h"', True, True),
        ('#define TWO \\\n 2\n#include "a.h"', True, True),
        ('#inc\\\nlude "a.h"', False, False),
        ('#include "a\\\n.h"', False, False),
        ('#include \\ \n"a.h"', False, False),
        ('/* note *\\\n/\n#include "a.h"\n/* */', False, False),
        ('??=include "a.h"', False, False),
        ("#include $MACRO", False, False),
        ('#if __has_include_next("a.h")\n#endif', False, False),
        ('// #include "a.h"', False, True),
        ("/*\n#include MACRO\n*/", False, True),
        ('auto s = R"x(\n#include "a.h"\n)x";', False, True),
        ('auto s = "/*";\n#include "a.h"\n// */', True, True),
        ("#include <a.h>", False, True),
        ("#include MACRO", False, False),
        ('#include_next "a.h"', False, False),
    ],
)
def test_which_includes_count(tmp_path, monkeypatch, line, reached, certain):
    (tmp_path / "a.h").touch()
    monkeypatch.chdir(tmp_path)
    request = from_source(f"{line}\n{KERNEL}", ["k"]).request
    assert (bool(request.headers), request.certain) == (reached, certain)


@pytest.mark.parametrize("directive", ["\f#include", "%:include", "#inc\\\nlude"])
def test_an_edit_is_seen_however_the_include_is_spelt(tmp_path, compiler, directive):
    for name in ("float", "int"):
        (tmp_path / "real.h").write_text(f"typedef {name} Real;")
        assert element(from_source(f'{directive} "{tmp_path}/real.h"\n{KERNEL}', ["k"], compiler=compiler)) == name


def test_a_program_outlives_its_files(tmp_path, compiler):
    files = {
        "src/k.cu": f'#include "../lib/once.h"\n#include <once.h>\n#include "sub/pick.h"\n{KERNEL}',
        "src/type.h": "#error the includer's own directory comes first\n",
        "src/sub/pick.h": '#include "type.h"\n',
        "src/sub/type.h": "#if __has_include(<once.h>)\ntypedef FORCED Real;\n#endif",
        "lib/once.h": '#pragma once\n#include "once.h"\nstruct Once {};\n',
        "forced.h": "#define FORCED double\n",
    }
    project = tmp_path / "project"
    for name, text in files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    options = ["-I", str(project / "lib"), f"--pre-include={project}/forced.h"]
    program = from_source(project / "src/k.cu", ["k"], options, compiler=compiler)
    shutil.rmtree(project)
    assert element(pickle.loads(pickle.dumps(program))) == "double"


def test_a_header_made_after_the_snapshot_is_not_seen(tmp_path, monkeypatch, compiler):
    monkeypatch.chdir(tmp_path)
    program = from_source(f'#include "late.h"\n{KERNEL}', ["k"], include_dirs=["."], compiler=compiler)
    (tmp_path / "late.h").write_text("typedef int Real;")
    with pytest.raises(CompileError, match=r"late\.h"):
        element(program)


def test_a_computed_include_is_read_anew_each_time(tmp_path, needs_nvrtc, cache_dir, events):
    (tmp_path / "once.h").write_text("#pragma once\nstruct Once {};\n")
    (tmp_path / "k.cu").write_text(f'#include "once.h"\n#include WHICH\n{KERNEL}')
    held = []
    for name in ("float", "int"):
        (tmp_path / "real.h").write_text(f'#include "once.h"\ntypedef {name} Real;')
        program = from_source(tmp_path / "k.cu", ["k"], ['-DWHICH="real.h"'])
        held.append(program.start(SM_90))
        assert element(program) == name
    assert not cache_dir.exists()
    assert [kind for kind, _ in events] == ["cache/bypass", "build"] * 2
