"""Speed against budget on SmolLM2-1.7B, beside `noria plan`. Draws the README's plot."""

import statistics
from pathlib import Path

from benchmarks import contenders, machine, models
from benchmarks.report import log, summary, table

BUDGETS_GIB = (0.6, 1, 1.5, 2, 2.5, 3, 3.4, 3.8)
PLOT = Path(__file__).parent.parent / "docs" / "speed-against-budget.png"


def main(work: Path, rounds: int) -> None:
    model = models.smol_folder()
    measured = {budget: [] for budget in BUDGETS_GIB}
    rates = []
    for _ in range(rounds):
        for budget, speeds in measured.items():
            machine.evict(model)
            run = contenders.noria(
                "run",
                model,
                "Why is the sky blue?",
                "--memory",
                f"{budget}GiB",
                "--max-tokens",
                17,
                "--draft",
                "none",
            )
            speeds.append((len(run["token_ids"]) - 1) / run["stats"]["decode_seconds"])
            rates.append(machine.disk_rate(model))
            log(f"{budget} GiB", [speeds[-1], rates[-1]])
    rate = int(statistics.median(rates))
    planned = [
        1
        / contenders.noria("plan", model, "--memory", f"{budget}GiB", "--disk-rate", rate)[
            "seconds_per_token"
        ]
        for budget in BUDGETS_GIB
    ]
    print(f"The disk gave {summary(r / 1e9 for r in rates)} GB/s.\n")
    rows = zip(
        BUDGETS_GIB,
        (summary(s, ".1f") for s in measured.values()),
        (f"{p:.1f}" for p in planned),
        strict=True,
    )
    table(["Budget, GiB", "Tokens/s", "`plan` expects"], rows)
    _draw([statistics.median(speeds) for speeds in measured.values()], planned, rate)


def _draw(measured: list[float], planned: list[float], rate: float) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.plot(BUDGETS_GIB, measured, "o-", label="measured")
    axes.plot(BUDGETS_GIB, planned, "--", color="grey", label="noria plan")
    axes.set(xlabel="--memory, GiB (the whole process)", ylabel="tokens/s", xlim=0, ylim=0)
    axes.set_title(f"SmolLM2-1.7B (3.2 GiB of bf16), disk at {rate / 1e9:.1f} GB/s")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(PLOT, dpi=110)
