"""Rows, contenders, and the alternating rounds that compare them."""

import gc
import importlib.util
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Round = Callable[[], float]  # does one short round, and returns its seconds per unit of work
Role = Literal["ours", "peer", "limit", "checkout"]


class Contender(NamedTuple):
    name: str
    role: Role
    module: str | None
    session: Callable[[], AbstractContextManager[Round]]


class Target(NamedTuple):
    """Our time is to be at most `factor` times the best time among `against`, plus `slack` seconds."""

    ours: str
    against: tuple[str, ...] | None  # None is every peer
    factor: float
    slack: float = 0.0
    goal: bool = False  # beyond what is required


@dataclass
class Row:
    key: str
    title: str
    rounds: int
    targets: list[Target] = field(default_factory=list)
    nbytes: int | None = None  # moved in a unit of work, where a rate says more than a time
    warm_up: int = 1
    patience: float = math.inf  # after three rounds, a peer that has used this many seconds sits the rest out
    contenders: list[Contender] = field(default_factory=list)

    def add(self, name: str, role: Role, module: str | None = None) -> Callable[[Callable[[], Iterator[Round]]], Any]:
        """Decorates a generator that sets up, yields its round, and then checks its results."""

        def register(generator: Callable[[], Iterator[Round]]) -> Any:
            self.contenders.append(Contender(name, role, module, contextmanager(generator)))
            return generator

        return register


def timed(work: Callable[[], object], units: int = 1, after: Callable[[], object] | None = None) -> Round:
    """`after` runs once the clock has stopped."""

    def one_round() -> float:
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
        if after is not None:
            after()
        return seconds / units

    return one_round


def measure(row: Row) -> dict[str, Any]:
    rounds: dict[str, Round] = {}
    sessions: dict[str, ExitStack] = {}
    absent: dict[str, str] = {}
    for contender in row.contenders:
        if contender.module and importlib.util.find_spec(contender.module.partition(".")[0]) is None:
            absent[contender.name] = "not installed"
            continue
        try:
            sessions[contender.name] = ExitStack()
            one_round = sessions[contender.name].enter_context(contender.session())
            for _ in range(row.warm_up):
                one_round()
            rounds[contender.name] = one_round
        except Exception as error:
            if contender.role == "ours":
                raise
            absent[contender.name] = f"failed: {type(error).__name__}: {error}"[:300]
    samples: dict[str, list[float]] = {name: [] for name in rounds}
    names, spent = list(rounds), dict.fromkeys(rounds, 0.0)
    peers = {contender.name for contender in row.contenders if contender.role == "peer"}
    elsewhere, latest = {each.name: each.role == "checkout" for each in row.contenders}, False
    for turn in range(row.rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            if turn < 3 or name not in peers or spent[name] < row.patience:
                if latest != (latest := elsewhere[name]):  # the GPU takes a millisecond to turn to another process
                    rounds[name]()
                began = time.perf_counter()
                samples[name].append(rounds[name]())
                spent[name] += time.perf_counter() - began
    results = {}
    for name, role, _, _ in row.contenders:
        if name in rounds:
            try:
                sessions[name].close()  # checks its results
                results[name] = _summary(samples[name]) | {"role": role}
            except AssertionError:
                if role == "ours":
                    raise
                absent[name] = "wrong result"
    rounds.clear()
    gc.collect()
    targets = [verdict for target in row.targets if (verdict := _judge(target, results))]
    return {"title": row.title, "rounds": row.rounds, "nbytes": row.nbytes} | {
        "results": results,
        "absent": absent,
        "targets": targets,
    }


def _summary(seconds: list[float]) -> dict[str, Any]:
    low, median, high = statistics.quantiles(seconds, method="inclusive") if len(seconds) > 1 else seconds * 3
    return {"median": median, "quartiles": [low, high], "samples": seconds}


def _judge(target: Target, results: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
    against = target.against or [name for name, result in results.items() if result["role"] == "peer"]
    rivals = {name: results[name]["median"] for name in against if name in results}
    if not rivals or target.ours not in results:
        return None
    rival, ours = min(rivals, key=rivals.__getitem__), results[target.ours]["median"]
    return target._asdict() | {
        "against": rival,
        "ratio": ours / rivals[rival],
        "excess": ours - rivals[rival],
        "met": ours <= target.factor * rivals[rival] + target.slack,
    }
