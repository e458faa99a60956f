"""Results as text, and as the README's chart."""

from pathlib import Path
from typing import Any

CHARTED = {
    "launch": "Launch",
    "same": "A loop of the same calls",
    "scalar": "A loop with a changing scalar",
    "random": "A loop in random order",
    "array": "Make and drop an array",
    "block": "Take and return a raw block",
    "graph": "Graph replay",
    "tensors": "Launch on PyTorch tensors",
    "small": "NumPy in and out, 3 x 4 KiB",
    "large": "NumPy in and out, 3 x 256 MiB",
    "upload": "Upload 1 GiB",
    "download": "Download 1 GiB",
    "fresh": "Download into a fresh array",
    "sweep": "Sweep under a limit",
    "tiles": "Stencil in tiles",
    "heat": "Job: heat diffusion",
    "stack": "Job: image stack",
    "start": "Start to first result",
    "builds": "16 builds",
}


def figure(seconds: float, nbytes: int | None) -> str:
    if nbytes:
        return f"{nbytes / seconds / 1e9:.3g} GB/s"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.3g} {unit}"


def text(row: dict[str, Any]) -> str:
    lines = [f"{row['title']} ({row['rounds']} rounds)"]
    ours = row["results"].get("cudrv", {}).get("median")
    for name, result in row["results"].items():
        low, high = result["quartiles"]
        spread, ratio = 100 * (high - low) / result["median"], f"{result['median'] / ours:7.2f} x" if ours else ""
        lines.append(f"  {name:44} {figure(result['median'], row['nbytes']):>11}  spread {spread:3.0f}% {ratio}")
    lines += [f"  {name:44} {reason}" for name, reason in row["absent"].items()]
    for target in row["targets"]:
        found, bound = f"{target['ratio']:.2f} x", f"{target['factor']:.2f} x"
        if target["slack"]:
            found, bound = f"{target['excess'] * 1e6:.2f} us over", figure(target["slack"], None)
        lines.append(
            f"  {'goal' if target['goal'] else 'target'} {'met' if target['met'] else 'MISSED'}: {target['ours']} "
            f"takes {found} the time of {target['against']} (at most {bound})"
        )
    return "\n".join(lines)


def chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    bars = {}
    for key, label in CHARTED.items():
        found = results["rows"].get(key, {}).get("results", {})
        peers = {name: result["median"] for name, result in found.items() if result["role"] == "peer"}
        if peers and "cudrv" in found:
            best = min(peers, key=peers.__getitem__)
            bars[label] = (peers[best] / found["cudrv"]["median"], best)
    picture = Figure(figsize=(8, 1.2 + 0.3 * len(bars)), layout="constrained")
    axes = picture.subplots()
    for place, (speed, best) in enumerate(bars.values()):
        axes.barh(place, speed - 1, left=1, color="#2a7f62" if speed >= 1 else "#b5482f", height=0.65)
        axes.annotate(f" {speed:.2f} x {best}", (max(speed, 1), place), va="center", fontsize=9)
    axes.set_xscale("log", base=2)
    axes.set_xticks([0.125, 0.25, 0.5, 1, 2, 4, 8, 16], ["1/8", "1/4", "1/2", "1", "2", "4", "8", "16"])
    axes.set_xlim(1 / 12, 40)
    axes.set_yticks(range(len(bars)), list(bars))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"cudrv's speed over that of the fastest peer\n{results['machine']['device']}", fontsize=11)
    picture.savefig(path, dpi=110)
