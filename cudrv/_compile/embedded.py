"""Programs that were built ahead of time, and the data in which a generated module holds them.

Format 1, which must stay readable for good, is a dict:

    names    the kernels' C++ names
    cuda     the compiler's major and minor version
    code     a packed binary for each architecture, such as "sm_90" or "compute_90"
    source   the packed request, or None
    inputs   a digest of all that went in, for `cudrv embed --check`

Packed means a line of JSON and then the image, compressed with zlib (which checksums it) and in base 64.
Importing a generated module unpacks nothing, so what unpacking needs is imported late.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

from cudrv._compile.request import CodeFile, Request
from cudrv._errors import CompileError
from cudrv._signals import reraise_if_signalled

if TYPE_CHECKING:
    from cudrv._compile.builds import Build
    from cudrv._compile.model import Binary, Target

FORMAT = 1
_NO_COMPILER = "prebuilt"  # the `compiler` of a request from `request_for_ptx`

_REGENERATE = "Run `cudrv embed` again"


def _pack(description: Any, image: bytes = b"") -> str:
    import binascii
    import json
    import zlib

    data = zlib.compress(json.dumps(description).encode() + b"\n" + image, 9)
    return binascii.b2a_base64(data, newline=False).decode()


def unpack(text: str) -> tuple[Any, bytes]:
    import binascii
    import json
    import zlib

    try:
        description, _, image = zlib.decompress(binascii.a2b_base64(text)).partition(b"\n")
        return json.loads(description), image
    except (ValueError, zlib.error) as error:
        reraise_if_signalled(error)
        raise CompileError(f"The embedded module is damaged. {_REGENERATE}.") from None


def pack_binary(binary: "Binary") -> str:
    from cudrv._compile import codec

    return _pack(codec.describe(binary._replace(log="", ptx="")), binary.image)


def unpack_binary(text: str) -> "Binary":
    from cudrv._compile import codec

    description, image = unpack(text)
    return codec.restore(image, description)


def request_for_ptx(packed: str, names: tuple[str, ...]) -> Request:
    """Make a request whose `source` is a packed binary of PTX. The simulator and the checks can start from that."""
    return Request(packed, None, names, (), (), _NO_COMPILER, (), True)


def holds_ptx(request: Request) -> bool:
    """Did `request_for_ptx` make this request?"""
    return request.compiler == _NO_COMPILER


def request_fields(request: Request) -> dict[str, Any]:
    """Return the fields of a request that format 1 stores. `linked` is among them only if it is not empty."""
    fields = {field: value for field, value in request._asdict().items() if field not in ("home", "linked", "prebuilt")}
    if request.linked:
        fields["linked"] = [request_fields(each) if isinstance(each, Request) else each for each in request.linked]
    return fields


def _restore_request(fields: dict[str, Any]) -> Request:
    request = Request(**{field: _tuples(value) for field, value in fields.items()})
    linked: Any = request.linked
    return request._replace(
        linked=tuple(_restore_request(each) if isinstance(each, dict) else CodeFile(*each) for each in linked)
    )


def pack_request(request: Request) -> str:
    return _pack(request_fields(request))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


class EmbeddedProgram(NamedTuple):
    names: tuple[str, ...]
    cuda: tuple[int, ...]
    code: dict[str, str]
    source: str | None

    def start(self, target: "Target") -> "Build":
        from cudrv._compile import builds

        try:
            if target.arch.startswith(("sm_", "compute_")):
                return builds.Build.of(unpack_binary(self.code[self._choose(target)]))
            return builds.start(self._request(), target)
        except CompileError as error:
            reraise_if_signalled(error)
            return builds.Build.of(error)

    def _request(self) -> Request:
        """Return what the simulator and the checks build: the embedded PTX or, if there is none, the source."""
        for arch, packed in self.code.items():
            if arch.startswith("compute_"):
                return request_for_ptx(packed, self.names)
        if self.source is None:
            raise CompileError(
                f"The embedded module has code for {', '.join(self.code)} but no PTX and no source, so it cannot run "
                f"on the simulator. {_REGENERATE} without --no-source."
            )
        return _restore_request(unpack(self.source)[0])

    def _choose(self, target: "Target") -> str:
        """Return the architecture whose code suits a GPU best, or raise a CompileError that says what to embed."""
        from cudrv._compile import arch

        device = arch.parse(target.arch)
        usable = [each for each in map(arch.parse, self.code) if each.runs_on(device)]
        if not usable:
            raise CompileError(
                f"The embedded module has no code for {device}, only for {', '.join(self.code)}. "
                f"{_REGENERATE} with --arch {device} as well."
            )
        best = arch.best(usable)
        driver = getattr(target, "driver_version", None)
        if driver is not None and not best.loads_on(driver, self.cuda):
            # A compiler that is older than the device has only PTX for it, so a cubin is not always to be had.
            remedy = f"with a compiler of CUDA {arch.show_driver(driver)} or older"
            if self.cuda[0] <= driver // 1000:
                remedy = f"with --arch {device} as well, or {remedy}"
            raise CompileError(
                f"The embedded {best} code is from CUDA {self.cuda[0]}.{self.cuda[1]}, but the driver "
                f"supports only CUDA {arch.show_driver(driver)}. {_REGENERATE} {remedy}, "
                "or update the driver."
            )
        return str(best)


def load(version: int, data: dict[str, Any]) -> EmbeddedProgram:
    if version != FORMAT:
        raise CompileError(
            f"The embedded module has format {version}, but this cudrv reads only format {FORMAT}. Upgrade cudrv."
        )
    return EmbeddedProgram(tuple(data["names"]), tuple(data["cuda"]), data["code"], data["source"])
