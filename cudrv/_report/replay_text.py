"""A replay's results as text for the terminal."""

from cudrv._messages import show_bytes
from cudrv._report.reader import Place
from cudrv._report.replay import TRAFFIC, Prediction
from cudrv._report.schema import COUNTERS
from cudrv._report.wording import show_counter, show_limit
from cudrv._trace import printable
from cudrv._trace.tables import text_table

_BAR = 30  # columns


def prediction_as_text(prediction: Prediction) -> str:
    recorded, verdict = prediction["recorded"], "the program runs."
    if (where := prediction["out_of_memory_at"]) is not None:
        verdict = f"the program runs out of memory at {Place.of(where)}\n    {printable(where['source'])}"
    rows = [(show_counter(name, prediction[name]), show_counter(name, recorded[name]), name) for name in COUNTERS]
    table = text_table(("predicted" if where is None else "until then", "recorded", "counter"), rows, numeric=2)
    return (
        f"Recorded with {show_limit(recorded['limit'])}. With {show_limit(prediction['limit'])}, {verdict}\n\n{table}"
    )


def sweep_as_text(result: Prediction) -> str:
    traffic = [row["bytes_uploaded"] + row["bytes_downloaded"] for row in result["limits"]]
    rows = [
        (
            show_bytes(row["limit"]),
            *(show_counter(name, row[name]) for name in TRAFFIC),
            "#" * -(-_BAR * moved // max(*traffic, 1)) if row["runs"] else "runs out of memory",
        )
        for row, moved in zip(result["limits"], traffic, strict=True)
    ]
    tight, roomy = result["smallest_that_runs"], result["smallest_without_spilling"]
    return (
        f"{text_table(('limit', 'evictions', 'uploaded', 'downloaded', 'traffic'), rows, numeric=4)}\n\n"
        f"The smallest limit that runs:         {show_bytes(tight)} ({tight} bytes)\n"
        f"The smallest limit that never spills: {show_bytes(roomy)} ({roomy} bytes)"
    )
