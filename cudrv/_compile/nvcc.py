"""nvcc, as an external process. It compiles the device half of a file and ignores the host half.

nvcc pastes its arguments into shell commands, and splits some of them at commas. So it is given no text of the
user's that either step would change: macros go in a file, a directory is reached through a link with a plain
name, and any other such text is refused.
"""

import os
import re
from collections.abc import Sequence

from cudrv._compile import probe, process, staging, toolkit
from cudrv._compile.arch import Arch
from cudrv._compile.model import Output
from cudrv._compile.request import Request
from cudrv._errors import CompileError

NAME = "nvcc"

# Debugging information records the working directory, by this name if $PWD gives it.
_HERE = "/proc/self/cwd"
_MACROS = "cudrv_macros.h"
_SPECIAL = r"""[`$"\\';&|<>()*?\[\]{}~#!\n\r]"""  # to a shell
_SPECIAL_IN_QUOTES = r"""[`$"\\]"""
_answers: dict[tuple[str, str], str] = {}


def _program() -> str:
    path = toolkit.find_nvcc()
    if path is None:
        raise CompileError(f'nvcc was not found; only compiler="nvcc" and host code need it. {toolkit.GET_NVCC}')
    return path


def identity() -> str:
    """Return text that changes with nvcc, its host compiler, the wheels' headers or its environment."""
    host = os.environ.get("NVCC_CCBIN") or "gcc"
    programs = [_program(), toolkit.on_path(host) or host]
    with open(programs[0], "rb") as file:
        start = file.read(4096)
    if start.startswith(b"#!"):  # a wrapper, which stays the same when the real one is upgraded
        programs += re.findall(r"/[\w./+-]*/nvcc\b", start.decode(errors="replace"))
    wheels = toolkit.header_stamps(toolkit.wheel_directories())
    return repr([*map(toolkit.stamp, programs), *wheels, *map(os.environ.get, process.NVCC_VARIABLES)])


def _ask(option: str) -> str:
    """Return what nvcc prints for one option, such as --version. The answer is remembered."""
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
    """Split each option that came as one string with its value, such as "-Xptxas -v", into two."""
    return [
        word for option in options for word in (option.split(None, 1) if re.match(r"-[\w-]+\s", option) else [option])
    ]


def _refuse(pattern: str, text: str, what: str, remedy: str) -> None:
    if match := re.search(pattern, text):
        raise CompileError(f"{what} {text!r} holds {match[0]!r}, which nvcc's shell would interpret. {remedy}")


def _options(given: Sequence[str]) -> tuple[list[str], str]:
    """The options for nvcc's command line, and directives in place of the -D and -U options among them."""
    options, directives = [], ""
    for option in given:
        if option.startswith(("-D", "-U")):
            directives += staging.directive(option.startswith("-D"), option[2:])
        else:
            _refuse(_SPECIAL, option, "The option", "Write it without that character.")
            options.append(option)
    # nvcc puts the host compiler's options first, so these macros still come before CUDA's own headers.
    return [*_words(options), f"-Xcompiler=-include,{_MACROS}"], directives


def _link_directories(stage: staging.Stage) -> tuple[list[str], dict[str, str]]:
    """The options for include directories, with only plain names in them, and what each new name stands for."""
    options, links = [], {}
    users = [("-I", option.removeprefix("-I")) for option in stage.options]
    # These are searched last of all, so that they only fill the gaps in nvcc's own toolkit.
    wheels = [("-Xcompiler=-idirafter,", directory) for directory in toolkit.wheel_directories(version()[0])]
    for index, (flag, directory) in enumerate(users + wheels):
        if not re.fullmatch(r"[\w./+-]+", directory, re.ASCII):
            link = f"cudrv_directory_{index}"
            os.symlink(directory, os.path.join(stage.directory, link))
            links[link + os.sep] = staging.spelling(directory) + os.sep
            directory = link
        options.append(flag + directory)
    return options, links


def _unlinked(text: str, links: dict[str, str]) -> str:
    """Put the real directories back in place of the links that `_link_directories` made."""
    return re.sub(r"cudrv_directory_\d+/", lambda match: links.get(match[0], match[0]), text)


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
    with process.undisturbed():
        from cudrv._compile import ptx  # a cache hit imports this module, and has no use for the reader

    # Taking a kernel's address instantiates it, and puts its lowered name in the PTX.
    after += "".join(
        f'#line 1 "{probe.kernel_row(index)}"\n'
        f'extern "C" {{ __device__ auto {_address_row(index)} = {probe.address(name)}; }}\n'
        for index, name in enumerate(request.names)
    )
    given, macros = staging.macros(request.options)
    options, early_macros = _options(given)
    home = os.path.dirname(os.path.realpath(_program()))
    _refuse(_SPECIAL_IN_QUOTES, home, "nvcc's directory", "Install the toolkit in another.")
    command = [_program(), f"-arch={arch}", *options]
    if version() >= (12, 9) and not any("frandom-seed" in option for option in command):
        command += ["--frandom-seed=1"]
    with staging.staged(request, probe.DECLARATIONS + macros, after) as stage:
        temporary = os.path.dirname(os.path.realpath(stage.directory))
        _refuse(_SPECIAL_IN_QUOTES, temporary, "The temporary directory", "Set TMPDIR to another.")
        with open(os.path.join(stage.directory, _MACROS), "w", encoding="utf-8") as file:
            file.write(f'#line 1 "<command line>"\n{early_macros}')
        directories, links = _link_directories(stage)
        listing = os.path.join(stage.directory, "cudrv_source.ptx")
        step = [*command, *directories, "-I.", "-ptx", stage.source, "-o", os.path.basename(listing)]
        status, log = process.run(step, stage.directory, {**os.environ, "PWD": _HERE})
        log = _unlinked(log, links).replace(staging.HOME + os.sep, "")
        if status:
            return Output(_explain(log))
        with open(listing, encoding="utf-8", errors="replace") as file:
            text = _without_directory(_unlinked(file.read(), links), stage.directory)
        module = ptx.read(text)
        rows = (module.variables[_address_row(index)].initializer for index in range(len(request.names)))
        symbols = tuple(row.relocations[0].symbol if row.relocations else "" for row in rows)
        lean = probe.without_rows(module).encode()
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
