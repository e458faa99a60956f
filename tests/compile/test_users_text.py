"""What users write (files, folder names and options) reaches the compiler as it is, or is refused."""

import re
import tempfile
from pathlib import Path

import pytest

from cudrv._compile import sources
from cudrv._compile.inputs import from_source
from cudrv._errors import CompileError

KERNEL = "__global__ void k(Real* x) {}\n"
# The last character of each ends in the byte of a backslash.
COMMENTS = [
    ("shift_jis", "表"),
    ("shift_jis", "結果をひとつ増やします。詳しくは下の表"),
    ("big5", "功"),
    ("big5", "這個函式計算成功"),
    ("gbk", "誠"),
    ("gbk", "向量的和必須真誠"),
]


def element(binary):
    return binary.kernels["k"].signature[0].element


@pytest.mark.parametrize("ending", ["\n", "\r\n", " \n", "\\\n"])
@pytest.mark.parametrize(("encoding", "comment"), COMMENTS)
def test_a_comment_swallows_no_line_however_its_file_is_read(tmp_path, encoding, comment, ending):
    code = '/* ~\n*/ #define A "\\n" \\\n 1\n'
    data = f"// {comment}{ending}{code}".encode(encoding)
    assert comment.encode(encoding).endswith(b"\\")
    (tmp_path / "k.cu").write_bytes(data)
    for source in (tmp_path / "k.cu", data.decode("latin-1"), data.decode(encoding)):
        first, rest = from_source(source, ["k"]).request.source.split("\n", 1)
        assert (first.rstrip().endswith("\\"), rest) == (False, code)


@pytest.mark.parametrize(
    "text", ["// é \\\nstill a comment\n", '"// é\\\n";', "#define É\\\n 1\n", 'R"(\n// é\\\n)";', "/* // é\\\n */"]
)
def test_every_other_backslash_stays(text):
    assert from_source(text, ["k"]).request.source == text


@pytest.mark.parametrize("computed", [False, True])
def test_a_headers_comment_swallows_no_line(tmp_path, build, compiler, computed):
    (tmp_path / "real.h").write_bytes("// 表\ntypedef short Real;\n".encode("shift_jis"))
    other = "#define H <stddef.h>\n#include H\n" * computed
    (tmp_path / "k.cu").write_text(f'{other}#include "real.h"\n{KERNEL}')
    assert element(build(tmp_path / "k.cu", compiler=compiler)).name == "short"


@pytest.mark.parametrize(
    ("include", "options"),
    [
        ('#define H "parts/real_type.h"', []),
        ("", ["-DH=<real_type.h>", "-I{folder}/parts"]),
        ("#define TEXT(x) #x\n#define NAME(x) TEXT(parts/real_##x.h)\n#define H NAME(type)", []),
        ('#define H "parts/outer.h"', []),
    ],
)
def test_a_computed_header_that_would_lose_a_line_is_refused(tmp_path, build, compiler, include, options):
    """Undecoded, the header's comment takes in its #define, and the kernel is built for the wrong type."""
    (parts := tmp_path / "parts").mkdir()
    (parts / "outer.h").write_text('#include "real_type.h"\n')
    (parts / "unrelated.h").write_bytes("// 表\nint x;\n".encode("shift_jis"))
    (tmp_path / "k.cu").write_text(f"{include}\n#include H\n#ifndef Real\n#define Real float\n#endif\n{KERNEL}")
    settings = {"options": [option.format(folder=tmp_path) for option in options], "compiler": compiler}
    header = "\n// 表\n#define Real short\n"
    (parts / "real_type.h").write_bytes(header.encode("shift_jis"))
    with pytest.raises(CompileError, match=r"real_type\.h is not UTF-8.*skip line 3"):
        build(tmp_path / "k.cu", **settings)
    (parts / "real_type.h").write_bytes(header.encode())
    assert element(build(tmp_path / "k.cu", **settings)).name == "short"


def test_utf_8_needs_no_guess(python, output, tmp_path):
    (tmp_path / "k.cu").write_text("// Größe\n", encoding="utf-8-sig")
    script = """
    import pathlib
    print(ascii(from_source(pathlib.Path("k.cu"), ["k"]).request.source), "charset_normalizer" in sys.modules)
    """
    assert output(python(script)) == r"'// Gr\xf6\xdfe\n' False"


def test_a_binary_header_is_refused_by_name(tmp_path):
    (tmp_path / "a.h").write_bytes(b"int a;\0 int b;\n")
    with pytest.raises(ValueError, match=r"a\.h holds NUL"):
        from_source("#include <a.h>", ["k"], include_dirs=[tmp_path])


def test_past_the_limit_a_source_or_header_is_refused_by_name(tmp_path):
    with open(tmp_path / "weights.npy", "wb") as file:
        file.truncate(sources.LIMIT + 1)
    for source, name in [
        (tmp_path / "weights.npy", "weights.npy"),
        ("#include <weights.npy>", "weights.npy"),
        (Path("/dev/zero"), "/dev/zero"),
        (";" * (sources.LIMIT + 1), "The source"),
    ]:
        with pytest.raises(ValueError, match=f"{name} is larger than 64 MiB"):
            from_source(source, ["k"], include_dirs=[tmp_path])


@pytest.mark.parametrize("piece", ["/* a\n", 'R"(a\n', '\\"', "\\\n", "/**/\\\n", "// é\\\n/* ", "\\\\"])
def test_text_that_never_closes_is_scanned_to_its_end(tmp_path, piece):
    """A scan that started again at each piece would take hours."""
    (tmp_path / "a.h").touch()
    request = from_source('#include <a.h>\n"é' + '"\n' * ('"' not in piece) + piece * 200_000, ["k"], [], [tmp_path])
    assert request.request.headers == ((str(tmp_path / "a.h"), ""),)


@pytest.mark.parametrize("name", ["kernels, v2", "a`touch ran`b", "$HOME $(touch ran)", 'it\'s "q" \\ ;*é'])
def test_a_folders_name_stays_text(tmp_path, build, compiler, name):
    (folder := tmp_path / name).mkdir()
    (folder / "k.cu").write_text(f'#define H "h.h"\n#include H\n{KERNEL}')
    (folder / "h.h").write_text("typedef short Real;\n")
    assert element(build(folder / "k.cu", compiler=compiler)).name == "short"
    (folder / "h.h").write_text("typedef shrt Real;\n")
    with pytest.raises(CompileError, match=re.escape(str(tmp_path / name[:4])) + r".*/h\.h:1: error"):
        build(folder / "k.cu", compiler=compiler)


@pytest.mark.parametrize("name", ["VALUE", "_VALUE", "CUDA_VALUE"])
def test_a_macro_arrives_exactly(build, compiler, name):
    value = r'''"a,b `echo` $HOME \\ \"q\" 'c' // /* ;é"'''
    source = f"""
    constexpr __host__ __device__ bool same(const char* a, const char* b) {{
        return *a == *b && (!*a || same(a + 1, b + 1));
    }}
    static_assert(same({name}, {value}) && {name}_SUM(1, 2) == 3, "changed");
    #ifdef {name}_GONE
    #error still defined
    #endif
    typedef short Real; {KERNEL}"""
    options = [f"-D{name}={value}", "-D", f"{name}_SUM(a,b)=(a + b)", f"-D{name}_GONE", f"-U{name}_GONE"]
    assert element(build(source, options=options, compiler=compiler)).name == "short"


def test_a_reserved_macro_comes_before_nvccs_own_headers(build, needs_nvcc):
    source = "#include <assert.h>\n__global__ void k(int* x) { assert(*x); }"
    assert [build(source, options=o, compiler="nvcc").prints for o in ([], ["-DNDEBUG"])] == [True, False]


@pytest.mark.parametrize("name", ["A", "_A"])
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("dir\\", "ends in a backslash"),
        ("1\n2", "line break"),
        ("http://host", "start a comment"),
        ("data/*", "start a comment"),
        ('R"(a', "never closed"),
        ("\udce9", "not text"),
    ],
)
def test_a_macro_that_cannot_arrive_exactly_is_refused(build, name, value, cause):
    with pytest.raises(CompileError, match=cause):
        build("__global__ void k() {}", options=[f"-D{name}={value}", "-DB=2"])


@pytest.mark.parametrize("option", ["-Xcompiler=-O2;true", "-Xptxas `true`", "-Xcompiler=$HOME", "-Xcompiler=*"])
def test_an_option_that_nvccs_shell_would_interpret_is_refused(build, needs_nvcc, option):
    with pytest.raises(CompileError, match="nvcc's shell"):
        build("__global__ void k() {}", options=[option], compiler="nvcc")


def test_the_temporary_directorys_name_stays_text(build, needs_nvcc, tmp_path, monkeypatch):
    def build_in(name):
        (tmp_path / name).mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / name))
        return build(f"typedef short Real; {KERNEL} // {name}", compiler="nvcc")

    assert element(build_in("it's a; b, (c)")).name == "short"
    with pytest.raises(CompileError, match="Set TMPDIR"):
        build_in("a`true`")
