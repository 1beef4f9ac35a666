"""What prefetch and each order of residency give, on the reference case."""

from pathlib import Path

from benchmarks import contenders, machine, models
from benchmarks.reference import BUDGET
from benchmarks.report import log, summary, table

RING_ONLY = "600MiB"
STEPS = {
    "Synchronous reads, least memory": {"memory": RING_ONLY, "prefetch": False},
    "Prefetch, least memory": {"memory": RING_ONLY},
    "Whole layers resident": {"memory": BUDGET, "order": "whole layers"},
    "Balanced, all tensors alike": {"memory": BUDGET, "order": "balanced"},
    "Balanced, FFN first": {"memory": BUDGET, "order": "FFN first"},
    "Balanced, small tensors first (Noria)": {"memory": BUDGET},
}


def main(work: Path, rounds: int) -> None:
    model = models.checkpoint(work, "8b")
    results = {name: [] for name in STEPS}
    for _ in range(rounds):
        for name, job in STEPS.items():
            machine.evict(model)
            results[name].append(contenders.worker("noria", model, tokens=6, **job))
            log(name, results[name][-1])
    table(
        ["", "s/token", "Read per token, GB"],
        (
            [
                name,
                summary(r["token_seconds"] for r in runs),
                summary((r["token_bytes"] / 1e9 for r in runs), ".1f"),
            ]
            for name, runs in results.items()
        ),
    )
