"""A Texture. To the compiler, a `cudaTextureObject_t` is an unsigned integer of 64 bits."""

from cudrv._array.texture import Texture, handle_of
from cudrv._marshal.binding import Binding
from cudrv._marshal.case import Case
from cudrv._marshal.parameters import KernelParameter

RANK = 5


def matches(parameter: KernelParameter, value: object) -> bool:
    return isinstance(value, Texture)


def bind(parameter: KernelParameter, value: Texture) -> Binding:
    handle, element, samplers = handle_of(value), parameter.element, parameter.usage.samplers
    if parameter.pointer or (element.kind, element.size, element.lanes) != ("uint", 8, 1):
        raise TypeError("got a Texture. Declare the parameter as a cudaTextureObject_t, or pass the array itself")
    if handle.runtime is not parameter.runtime:
        raise ValueError(f"the texture belongs to {handle.runtime!r}. Make another under this State")
    if samplers and f"tex{handle.ndim}D" not in samplers:
        advice = "If its last axis is x, pass channels=1" if handle.description.channels > 1 else (
            "If its last axis holds channels, give it 2 or 4 of them, or drop it if it has one"
        )  # fmt: skip
        if "tex1Dfetch" in samplers:
            advice = "In place of tex1Dfetch<T>(t, i), write tex1D<T>(t, i + 0.5f), or take a const T*"
        raise TypeError(
            f"{value!r} is read with tex{handle.ndim}D, but the kernel uses only {' and '.join(samplers)}. {advice}"
        )
    return Binding("Q", (handle,))


def repeat(parameter: KernelParameter, value: Texture, arg: str, case: Case) -> bool:
    handle = case.local()
    case.has_type(arg, Texture)
    case.guards.append(f"({handle} := {arg}._handle).runtime is {case.constant(parameter.runtime)}")
    # Another library's stream may be capturing, which only the general path finds out.
    case.guards.append(f"{handle}.ndim == {handle_of(value).ndim} and not timeline.foreign")
    case.values.append(f"{handle}.value")
    return True
