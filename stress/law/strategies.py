"""What the steps of a program choose from."""

from hypothesis import strategies as st

from stress import kernels
from stress.law.model import CHUNK, View

SLOTS = 5
WARM = 3  # calls, of which the last may take a shortcut

# Repeats are weights. Failures shrink towards the first of each list.
WINDOWS = ["whole"] * 8 + ["front", "back", "middle"] * 2 + ["tail", "off by 4", "off by 1", "empty"]
_DTYPES = ["u4"] * 4 + ["u1", "u8"]
_LAYOUTS = ["dense"] * 16 + ["strided", "reversed", "swapped", "transposed"]
_KINDS = ["plain", "device"] * 4 + ["bytearray", "unpickled", "read-only", "foreign"]
# Of 9 and 11 chunks too, since their size classes are larger.
_SIZES = [64, CHUNK, CHUNK + 8, 2 * CHUNK, 20000, 9 * CHUNK - 8, 9 * CHUNK, 11 * CHUNK]

slots = st.integers(0, SLOTS - 1)
views = st.builds(View, slots, *map(st.sampled_from, (WINDOWS, _DTYPES, _LAYOUTS)))
dense_views = st.builds(View, slots, *map(st.sampled_from, (WINDOWS[:-1], _DTYPES, ["dense"])))
any_layout = st.sampled_from(["dense", "dense", "strided", "reversed", "transposed", "swapped"])
kinds, sizes = st.sampled_from(_KINDS), st.sampled_from(_SIZES)
effects = st.sampled_from(kernels.EFFECTS)
streams = st.sampled_from(["home", "home", "first", "second", "home", "first", "neighbour's"])
rooms = st.sampled_from([None, 24, 12, 20, 16, 32, 4])  # in chunks
picks = st.integers(0, 7)
flags = st.booleans()
turns = st.lists(st.sampled_from(["they write", "we read", "we write", "they read"]), max_size=6)
