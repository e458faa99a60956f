"""Moving a gibibyte, and sweeping over more data than fits."""

import functools
from contextlib import contextmanager

import numpy as np

import cudrv
from benchmarks import by_hand, peers
from benchmarks.harness import Row, Target, timed
from benchmarks.peers import BLOCK, blocks, ours, same, synchronize
from cudrv._host import bytes_at
from cudrv.state import State

GIB = 1 << 30
N = GIB // 4
HELD = "cudrv, held and moved repeatedly"
data = functools.cache(lambda: peers.random(N))


def _targets(over_peers, of_pinned):
    return [
        Target("cudrv", ("CuPy", "PyTorch"), 1 / over_peers),
        Target("cudrv", ("pinned",), 1 / of_pinned, goal=True),
        Target(HELD, ("pinned",), 1 / 0.95, goal=True),
    ]


upload = Row("upload", "Upload 1 GiB from an ordinary array, never seen before", 9, _targets(4, 0.85), GIB, patience=1)
download = Row("download", "Download 1 GiB into an existing array", 9, _targets(2.3, 0.8), GIB, patience=0.5)
fresh = Row("fresh", "Download 1 GiB into a fresh array", 3, nbytes=GIB)


def _touch(array):
    """Have the device copy be the newer one, without changing what is checked."""
    ours["add"][1, 1](array, array, array, 0)
    synchronize()


def _uploading(send, fetch):
    sent = []

    def one_round():
        sent.clear()
        source = data().copy()
        return timed(lambda: (sent.append(send(source)), synchronize()))()

    yield one_round
    same(fetch(sent.pop()), data())


def _downloading(fetch_into):
    out = np.ones(N, np.float32)
    yield timed(lambda: fetch_into(out))
    same(out, data())


def _fetching(fetch):
    fetched = []

    def one_round():
        fetched.clear()
        return timed(lambda: fetched.append(fetch()))()

    yield one_round
    same(fetched.pop(), data())


@upload.add("cudrv", "ours")
def _():
    yield from _uploading(cudrv.asarray, np.asarray)


@download.add("cudrv", "ours")
def _():
    source, out = cudrv.asarray(data()), np.ones(N, np.float32)

    def one_round():
        cudrv.use(out)[...] = source
        synchronize()
        return timed(lambda: cudrv.free(out))()

    yield one_round
    same(out, data())


@fresh.add("cudrv", "ours")
def _():
    yield from _fetching(functools.partial(np.asarray, cudrv.asarray(data())))


def _held(one_round):
    array = data().copy()
    with cudrv.run(array):
        for _ in range(3):
            _touch(array)
            cudrv.peek(array)
        yield lambda: one_round(array)
        _touch(array)
    same(array, data())


def _edit(array):
    with cudrv.modify(array):
        pass


@upload.add(HELD, "ours")
def _():
    yield from _held(lambda array: timed(lambda: (_edit(array), synchronize()))())


@download.add(HELD, "ours")
def _():
    yield from _held(lambda array: _touch(array) or timed(lambda: cudrv.peek(array))())


@upload.add("CuPy", "peer", "cupy")
def _():
    import cupy

    yield from _uploading(cupy.asarray, cupy.asnumpy)


@upload.add("CuPy, set", "peer", "cupy")
def _():
    import cupy

    target = cupy.empty(N, np.float32)
    yield from _uploading(lambda source: target.set(source) or target, cupy.asnumpy)


@download.add("CuPy", "peer", "cupy")
def _():
    import cupy

    source = cupy.asarray(data())
    yield from _downloading(lambda out: source.get(out=out))


@fresh.add("CuPy", "peer", "cupy")
def _():
    import cupy

    yield from _fetching(cupy.asarray(data()).get)


@upload.add("PyTorch", "peer", "torch")
def _():
    import torch

    yield from _uploading(lambda source: torch.from_numpy(source).cuda(), torch.Tensor.cpu)


@download.add("PyTorch", "peer", "torch")
def _():
    import torch

    source = torch.from_numpy(data()).cuda()
    yield from _downloading(lambda out: torch.from_numpy(out).copy_(source))


@fresh.add("PyTorch", "peer", "torch")
def _():
    import torch

    yield from _fetching(torch.from_numpy(data()).cuda().cpu)


@by_hand.add_each(upload)
def _(hands):
    yield from _uploading(hands.sent, lambda block: hands.fetched(block, data()))


@by_hand.add_each(download)
def _(hands):
    yield from _downloading(functools.partial(hands.get, hands.sent(data())))


@by_hand.add_each(fresh)
def _(hands):
    yield from _fetching(functools.partial(hands.fetched, hands.sent(data()), data()))


@contextmanager
def pinned():
    """Copies of a gibibyte between pinned memory and the device, each half on a stream of its own if asked."""
    driver = peers.driver()
    host, ptr, streams = driver.host_malloc(GIB), driver.malloc(GIB), [driver.create_stream() for _ in range(2)]
    view = bytes_at(host, GIB).view(np.float32)
    view[:] = data()
    driver.upload(ptr, host, GIB, streams[0])
    synchronize()
    view[:] = 0
    driver.download(host, ptr, GIB, streams[0])
    synchronize()

    def move(up, down):
        if up:
            driver.upload(ptr, host, up, streams[0])
        if down:
            driver.download(host + up, ptr + up, down, streams[1])
        synchronize()

    yield move
    same(view, data())
    driver.free(ptr)
    driver.host_free(host)


@upload.add("pinned", "limit")
def _():
    with pinned() as move:
        yield timed(lambda: move(GIB, 0))


@download.add("pinned", "limit")
def _():
    with pinned() as move:
        yield timed(lambda: move(0, GIB))


ARRAYS, EACH, SWEEPS = 16, (128 << 20) // 4, 2
BOTH_WAYS = "pinned, both ways at once"
sweep = Row(
    "sweep",
    "Update 16 x 128 MiB in place, under a limit of 512 MiB",
    rounds=7,
    patience=3,
    targets=[Target("cudrv", ("CuPy",), 1 / 5), Target("cudrv", (BOTH_WAYS,), 1 / 0.8, goal=True)],
    nbytes=ARRAYS * EACH * 4,
)


def _sweeping(update, finish, holding):
    arrays, sweeps = [np.full(EACH, index, np.float32) for index in range(ARRAYS)], []

    def loop():
        for _ in range(SWEEPS):
            for array in arrays:
                update(array)
            sweeps.append(None)
        finish()

    with holding(arrays):
        yield timed(loop, SWEEPS)
    for index, array in enumerate(arrays):
        assert array.min() == array.max() == index + len(sweeps)


@contextmanager
def limited(nbytes):
    """A state of its own, so that its statistics are those of this contender."""
    cudrv.configure(memory_limit=nbytes)
    yield (state := State())
    with state:
        assert cudrv.stats().peak_bytes <= nbytes
    state.close()
    cudrv.configure(memory_limit=None)


@sweep.add("cudrv", "ours")
def _():
    with limited(512 << 20) as state:

        @contextmanager
        def holding(arrays):
            with state:
                block = cudrv.run(*arrays)
                block.__enter__()
            yield
            block.__exit__(None, None, None)

        def update(array):
            with state:
                ours["increment"][blocks(EACH), BLOCK](array, EACH)

        yield from _sweeping(update, synchronize, holding)


@contextmanager
def _nothing(_arrays):
    yield


@sweep.add("CuPy", "peer", "cupy")
def _():
    import cupy

    page = cupy.empty(EACH, np.float32)

    def update(array):
        page.set(array)
        peers.cupy_kernel("increment")((blocks(EACH),), (BLOCK,), (page, np.int32(EACH)))
        page.get(out=array)

    yield from _sweeping(update, synchronize, _nothing)


@sweep.add("PyTorch", "peer", "torch")
def _():
    from torch import from_numpy

    yield from _sweeping(lambda array: from_numpy(array).copy_(from_numpy(array).cuda().add_(1)), synchronize, _nothing)


@by_hand.add_each(sweep, launches=True)
def _(hands):
    page = hands.empty_like(np.empty(EACH, np.float32))

    def update(array):
        hands.put(page, array)
        hands.launch("increment", page, EACH)
        hands.get(page, array)

    yield from _sweeping(update, synchronize, _nothing)


@sweep.add(BOTH_WAYS, "limit")
def _():
    with pinned() as move:
        yield timed(lambda: [move(GIB // 2, GIB // 2) for _ in range(2 * sweep.nbytes // GIB)])


ROWS = [upload, download, fresh, sweep]
