"""C++ types from the DWARF entries that pyelftools reads.

CUDA's DWARF has no namespaces, no alignments and no underlying types of enums. So a library's type is known by its
name or by what a probe says of it, and an alignment is taken to be as strict as the size allows.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from elftools.dwarf.dwarf_expr import DWARFExprParser

from cudrv._compile import probe, symbols
from cudrv._compile.model import CType, Field, Indexing, Kind, pointer_type, qualified, view_type

_ALIASES = ("DW_TAG_typedef", "DW_TAG_const_type", "DW_TAG_volatile_type", "DW_TAG_restrict_type")
_RECORDS = ("DW_TAG_structure_type", "DW_TAG_class_type", "DW_TAG_union_type")
_POINTERS = ("DW_TAG_pointer_type", "DW_TAG_reference_type", "DW_TAG_rvalue_reference_type")
_ENCODINGS: dict[int, Kind] = {2: "bool", 4: "float", 5: "int", 6: "int", 7: "uint", 8: "uint", 16: "uint"}
_VOID = CType("void", "void", 1, 1)
_STRICTEST = 16
_COMPLEX_SIZES = {"complex<float>": 8, "complex<double>": 16}
_LAYOUTS = {"C": "", "F": ", layout_left", "positive": ", layout_stride"}


def _value(entry: Any, attribute: str, default: Any = None) -> Any:
    found = entry.attributes.get(f"DW_AT_{attribute}")
    return default if found is None else found.value


def name_of(entry: Any) -> str:
    return str(_value(entry, "name", b"").decode(errors="replace"))


def _type_name(entry: Any) -> str:
    """Return a type's name without its scopes, or "" if it has none. Older compilers give a mangled name."""
    name = re.sub(r"[\w$]+::", "", symbols.demangle(name_of(entry)))
    return "" if re.search(r"^__C\d+$|unnamed type|^_Z", name) else name


def type_of(entry: Any) -> Any:
    return entry.get_DIE_from_attribute("DW_AT_type") if "DW_AT_type" in entry.attributes else None


def unwrap(entry: Any) -> tuple[Any, tuple[int, ...], bool, list[str]]:
    """The type under any aliases and arrays, the arrays' shape, whether it is const, and its typedefs' names."""
    shape: list[int] = []
    const, aliases = False, []
    while entry is not None and (entry.tag in _ALIASES or entry.tag == "DW_TAG_array_type"):
        const |= entry.tag == "DW_TAG_const_type"
        aliases.append(name_of(entry))
        shape += [_value(each, "count", _value(each, "upper_bound", -1) + 1) for each in entry.iter_children()]
        entry = type_of(entry)
    return entry, tuple(shape), const, aliases


def _offset(member: Any) -> int | None:
    """Return a member's offset, or None for a static member or a virtual base."""
    location = _value(member, "data_member_location")
    if not isinstance(location, list):
        return location if isinstance(location, int) else None
    first, *rest = DWARFExprParser(member.cu.structs).parse_expr(location)
    return int(first.args[0]) if first.op_name == "DW_OP_plus_uconst" and not rest else None


def _members(record: Any, base: int = 0) -> Iterator[tuple[Any, int]]:
    """Give a record's members with their offsets. Those of base classes and anonymous structs count as its own."""
    for member in record.iter_children():
        if member.tag in ("DW_TAG_member", "DW_TAG_inheritance") and (offset := _offset(member)) is not None:
            inner = unwrap(type_of(member))[0]
            nameless = not name_of(member) or name_of(member).startswith("__b_")  # as CUDA 13.0 calls a base class
            if nameless and inner.tag in _RECORDS and inner.tag != "DW_TAG_union_type":
                yield from _members(inner, base + offset)
            elif name_of(member) or inner.tag in _RECORDS:  # or else it is a bit-field that only pads
                yield member, base + offset


def _is_ours(view: Any) -> bool:
    """Is it `cudrv::view`? Older compilers show that in a mangled name, and newer ones in its members' typedefs."""
    aliases = [alias for member, _ in _members(view) for alias in unwrap(type_of(member))[3]]
    return name_of(view).startswith("_ZN5cudrv4view") or "cudrv_index" in aliases


def _is_empty(entry: Any) -> bool:
    """Is it a record with no members? A member of such a type may share its address with another."""
    return entry is not None and entry.tag in _RECORDS and next(_members(entry), None) is None


def _pointer_in(record: Any) -> Any:
    """Find the pointer at the start of a record, however deeply a library has wrapped it."""
    for member, offset in _members(record):
        inner = unwrap(type_of(member))[0]
        found = inner if inner.tag in _POINTERS else _pointer_in(inner) if inner.tag in _RECORDS else None
        if found is not None and not offset:
            return found
    return None


def _opaque(name: str, size: int) -> CType:
    return CType(name, "struct", size, min(size & -size, _STRICTEST) or 1)


class Reader:
    """Turns DWARF entries into `CType`s. `indexings` says which types, by their spellings, are spans or mdspans.

    `undescribed` gathers the C++ spellings of the types of which more would be known if a probe held them.
    """

    def __init__(self, indexings: Mapping[str, Indexing | None]) -> None:
        self.undescribed: dict[str, None] = {}
        self._indexings = indexings

    def read(self, entry: Any, spelling: str, level: int) -> CType:
        """Describe the type `entry`. `spelling` is C++ for its innermost type, under its pointers and arrays.

        At `level` 0 it is passed by value, so its pointers take arrays. At 1 it is an element of such an array. At 2
        only its name matters, which is where a struct that points to itself ends.
        """
        entry, shape, _, _ = unwrap(entry)
        if entry is None:
            return _VOID
        name, size = _type_name(entry), _value(entry, "byte_size", 0)
        if entry.tag in _POINTERS:
            ctype = pointer_type(*self._target(entry, spelling, level))
        elif entry.tag == "DW_TAG_enumeration_type":
            negative = any(not 0 <= _value(each, "const_value", 0) < 2**63 for each in entry.iter_children())
            ctype = CType(f"enum {name or 'with no name'}", "int" if negative else "uint", size, size)
        elif entry.tag == "DW_TAG_base_type" and size <= 8:
            ctype = CType(name, "char" if name == "char" else _ENCODINGS[_value(entry, "encoding")], size, size)
        elif entry.tag in _RECORDS and size and level < 2:
            ctype = self._record(entry, spelling, level)
        elif entry.tag in _RECORDS:
            ctype = _VOID._replace(name=name)
            if level < 2:
                self.undescribed[spelling] = None
        else:
            ctype = _opaque(name, size) if size else _VOID
        if count := math.prod(shape) * bool(shape):
            name = ctype.name + "".join(f"[{length}]" for length in shape)
            row = ctype.lanes if ctype.lanes > 1 else shape[-1]
            ctype = ctype._replace(name=name, size=ctype.size * count, lanes=ctype.lanes * count, row=row)
        return ctype

    def _target(self, pointer: Any, spelling: str, level: int) -> tuple[CType, bool]:
        target, _, const, _ = unwrap(type_of(pointer))
        another = target is not None and target.tag in _POINTERS  # a list holds arrays, and not their elements
        return self.read(type_of(pointer), spelling, level + (not another)), const

    def _record(self, entry: Any, spelling: str, level: int) -> CType:
        name, size = _type_name(entry), _value(entry, "byte_size")
        ctype = _opaque(name or f"struct of {size} bytes", size)
        if name in probe.KNOWN and _COMPLEX_SIZES.get(name, size) == size:
            return ctype._replace(kind=probe.KNOWN[name][0], lanes=probe.KNOWN[name][1])
        if entry.tag == "DW_TAG_union_type":
            return ctype
        elements = f"cudrv_inner<decltype((({spelling}*)0)->{{}})>::cudrv_type"
        if name.startswith("view<") and _is_ours(entry):
            return view_type(*self._target(_pointer_in(entry), elements.format("data"), level), (size - 8) // 16)
        if (indexing := self._indexings.get(spelling)) is not None:
            accessor = "data()" if indexing.order == "flat" else "data_handle()"
            target, const = self._target(_pointer_in(entry), elements.format(accessor), level)
            extents = ", ".join("dynamic_extent" if each is None else str(each) for each in indexing.extents)
            if indexing.order == "flat":
                name = f"span<{qualified(target, const)}{f', {extents}' * (None not in indexing.extents)}>"
            else:
                name = f"mdspan<{qualified(target, const)}, extents<{extents}>{_LAYOUTS[indexing.order]}>"
            return CType(f"cuda::std::{name}", "struct", size, 8, 1, (), target, const, indexing)
        if name.startswith(("span<", "mdspan<")) and not level:
            self.undescribed[spelling] = None
        return ctype._replace(fields=tuple(self._fields(entry, elements, level)))

    def _fields(self, record: Any, elements: str, level: int) -> list[Field]:
        fields: list[Field] = []
        for member, offset in _members(record):
            name = name_of(member)
            inner, shape, _, _ = unwrap(type_of(member))
            if (bits := _value(member, "bit_size")) is not None:
                # DWARF counts from the most significant bit of the storage unit.
                end = 8 * (offset + _value(member, "byte_size")) - _value(member, "bit_offset")
                start, end = (end - bits) // 8, -(-end // 8)
                if fields and fields[-1].type.name == "bit-fields":
                    name, start = f"{fields[-1].name},{name}", fields.pop().offset
                fields.append(Field(name, start, _opaque("bit-fields", end - start)))
            elif 0 not in shape and not _is_empty(inner):
                ctype = self.read(inner, elements.format(name), level)
                name = name or ",".join(map(name_of, inner.iter_children()))
                while any(name == field.name for field in fields):  # a base class has one too
                    name += "_"
                fields.append(Field(name, offset, ctype, shape))
        return fields
