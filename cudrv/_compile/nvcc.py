"""nvcc, as an external process. It compiles the device half of a file and ignores the host half."""

import os
import re
from collections.abc import Sequence

from cudrv._compile import probe, process, ptx, staging, toolkit
from cudrv._compile.arch import Arch
from cudrv._compile.model import Output, Request
from cudrv._errors import CompileError

NAME = "nvcc"

# Debugging information records the working directory, by this name if $PWD gives it.
_HERE = "/proc/self/cwd"
_answers: dict[tuple[str, str], str] = {}


def _program() -> str:
    path = toolkit.find_nvcc()
    if path is None:
        raise CompileError(f'nvcc was not found; only compiler="nvcc" needs it. {toolkit.GET_NVCC}')
    return path


def identity() -> str:
    host = os.environ.get("NVCC_CCBIN") or "gcc"
    programs = [_program(), toolkit.on_path(host) or host]
    with open(programs[0], "rb") as file:
        start = file.read(4096)
    if start.startswith(b"#!"):  # a wrapper, which stays the same when the real one is upgraded
        programs += re.findall(r"/[\w./+-]*/nvcc\b", start.decode(errors="replace"))
    return repr([*map(toolkit.stamp, programs), *map(os.environ.get, process.NVCC_VARIABLES)])


def _ask(option: str) -> str:
    key = (identity(), option)
    if key not in _answers:
        with process.private_directory() as directory:
            status, text = process.run([_program(), option], directory)
        if status:
            raise CompileError(f"`{_program()} {option}` failed: {text.strip()} {toolkit.GET_NVCC}", text)
        _answers[key] = text
    return _answers[key]


def version() -> tuple[int, int]:
    match = re.search(r"release (\d+)\.(\d+)", _ask("--version"))
    if match is None:
        raise CompileError(f"{_program()} does not report an nvcc version. {toolkit.GET_NVCC}")
    return int(match[1]), int(match[2])


def architectures() -> Sequence[int]:
    return [int(number) for number in re.findall(r"compute_(\d+)", _ask("--list-gpu-arch"))]


def _address_row(index: int) -> str:
    return f"{probe.PREFIX}address_{index}"


def _words(options: Sequence[str]) -> list[str]:
    """An option and its value may come as one string."""
    return [
        word for option in options for word in (option.split(None, 1) if re.match(r"-[\w-]+\s", option) else [option])
    ]


def _without_directory(text: str, directory: str) -> str:
    """The PTX without the temporary path, or the hash of it in internal symbols, which differ in every build."""
    for prefix in (directory, _HERE, staging.HOME):
        text = text.replace(prefix + os.sep, "")
    text = re.sub(r"_[0-9a-f]{8}(?=_\d+_cudrv_source_cu)", "_00000000", text)
    # Debugging information spells the same symbols in decimal bytes, over several lines.
    gap = r"(?:,|\s+\.b8 )"
    ending = gap.join(map(str, b"_cudrv_source_cu"))
    hashed = rf"(?<=\b95)(?:{gap}\d+){{8}}(?={gap}95(?:{gap}\d\d){{2}}{gap}{ending})"
    return re.sub(hashed, lambda match: re.sub(r"\b\d+", str(ord("0")), match[0]), text)


def translate(request: Request, after: str, arch: Arch) -> Output:
    # Taking a kernel's address instantiates it, and puts its lowered name in the PTX.
    after += "".join(
        f'#line 1 "{probe.kernel_row(index)}"\n'
        f'extern "C" {{ __device__ auto {_address_row(index)} = {probe.address(name)}; }}\n'
        for index, name in enumerate(request.names)
    )
    given, macros = staging.macros(request.options)
    command = [_program(), f"-arch={arch}", *_words(given)]
    if version() >= (12, 9) and not any("frandom-seed" in option for option in command):
        command += ["--frandom-seed=1"]
    with staging.staged(request, probe.DECLARATIONS + macros, after) as stage:
        listing = os.path.join(stage.directory, "cudrv_source.ptx")
        step = [*command, *stage.options, "-ptx", stage.source, "-o", os.path.basename(listing)]
        status, log = process.run(step, stage.directory, {**os.environ, "PWD": _HERE})
        log = log.replace(staging.HOME + os.sep, "")
        if status:
            return Output(_explain(log))
        with open(listing, encoding="utf-8", errors="replace") as file:
            text = _without_directory(file.read(), stage.directory)
        found = ptx.variables(text)
        symbols = tuple(found[_address_row(index)].value.strip() for index in range(len(request.names)))
        lean = ptx.without_variables(text, probe.PREFIX).encode()
        if arch.virtual:
            return Output(log, lean + b"\0", text, symbols)
        with open(listing, "wb") as stripped:
            stripped.write(lean)
        step = [*command, "-cubin", os.path.basename(listing), "-o", "out.cubin"]
        status, more = process.run(step, stage.directory)
        if status:
            return Output(log + more)
        with open(os.path.join(stage.directory, "out.cubin"), "rb") as cubin:
            return Output(log + more, cubin.read(), text, symbols)


def _explain(log: str) -> str:
    if re.search(r"^(gcc|g\+\+): No such file|Failed to preprocess host compiler", log, re.MULTILINE):
        return f"{log}\nerror: nvcc needs a host C++ compiler. Install g++, or set NVCC_CCBIN to one."
    return log
