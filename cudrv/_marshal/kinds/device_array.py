"""A DeviceArray."""

from cudrv._array.device_array import DeviceArray, view_of
from cudrv._array.view import HeldView, View
from cudrv._marshal.binding import Binding, pointer_to
from cudrv._marshal.case import Case
from cudrv._marshal.parameters import KernelParameter
from cudrv._residency.span import Span

RANK = 20


def matches(parameter: KernelParameter, value: object) -> bool:
    return isinstance(value, DeviceArray) and parameter.pointer


def bind(parameter: KernelParameter, value: DeviceArray) -> Binding:
    view = view_of(value)
    span = span_of(parameter, view)
    if not view.layout.contiguous:
        raise ValueError(
            "the DeviceArray is not C-contiguous. Declare the parameter as a cudrv::view, which takes any layout. "
            f"Otherwise: {parameter.advise('d.copy()').lower()}"
        )
    return pointer_to(span)


def span_of(parameter: KernelParameter, view: View) -> Span:
    """Apply the rules that hold in any layout, and return the span that the view covers."""
    alignment = parameter.alignment_for(view.dtype)
    if view.runtime is not parameter.runtime:
        raise ValueError(f"the array belongs to {view.runtime!r}. {parameter.advise('cudrv.asarray(np.asarray(d))')}")
    parameter.check_writeable(view.layout.writeable)
    view.check_not_freed("the array")
    span = view.span(parameter.access, alignment, parameter)
    if span.buffer is not None and span.nbytes:
        parameter.check_aligned(span.low + (0 if span.buffer.managed else span.buffer.ptr), view.dtype)
    return span


def repeat(parameter: KernelParameter, value: DeviceArray, arg: str, case: Case) -> bool:
    view, place = view_of(value), case.local()
    accepted = parameter.accepted[type(view)]
    case.has_type(arg, DeviceArray)
    if isinstance(view, HeldView):
        if not view.find_buffer() or view.offset % parameter.alignment_for(view.dtype):
            return False
        case.type_tests.append(f"type({place} := {arg}._view) is {case.constant(HeldView)}")
        case.guards.append(f"({place}.hold.buffer is {place}.buffer is not None or {place}.find_buffer())")
        case.guards.append(f"{place}.signature in {case.constant(accepted)}")
    elif view.signature and view.buffer.managed:  # in another library's memory, its offset says nothing of alignment
        case.type_tests.append(f"({place} := {arg}._view).signature in {case.constant(accepted)}")
    else:
        return False
    accepted.add(view.signature)
    case.values.append(case.resident_pointer(place, f"{place}.layout.extent", parameter.writes))
    return True
