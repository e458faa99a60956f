"""The values that were given to a module's variables, in the order in which they must be written."""

# A variable's symbol or, for a part of it, that and the offsets of its first byte and of its end. Pickles hold these.
Place = str | tuple[str, int, int]


def symbol_of(place: Place) -> str:
    return place if isinstance(place, str) else place[0]


def _covers(place: Place, other: Place) -> bool:
    if isinstance(place, str):
        return place == symbol_of(other)
    return not isinstance(other, str) and place[0] == other[0] and place[1] <= other[1] and other[2] <= place[2]


def overwrite(values: dict[Place, bytes], place: Place, data: bytes) -> None:
    """Add the newest value, and forget those of which it leaves nothing."""
    if data:
        for other in [other for other in list(values) if _covers(place, other)]:
            values.pop(other, None)
        values[place] = data
