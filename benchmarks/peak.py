"""The command's peak RSS (VmHWM) at five budgets, with a short and a 2,000-token prompt."""

from pathlib import Path

from benchmarks import contenders, models
from benchmarks.report import log, table

BUDGETS_MIB = (1024, 1536, 2560, 4096, 5632)


def main(work: Path, rounds: int) -> None:
    model, rows = models.checkpoint(work, "8b"), []
    for budget in BUDGETS_MIB:
        rows.append([budget])
        for tokens in (8, 2000):
            arguments = "--raw", "--memory", f"{budget}MiB", "--max-tokens", 3
            run = contenders.noria(
                "run", model, "-", *arguments, stdin=models.text_of(model, tokens)
            )
            log(f"{budget} MiB, {run['prompt_tokens']} tokens", run["stats"])
            rows[-1].append(-(-run["stats"]["peak_memory"] // 2**20))
        rows[-1].append(run["stats"]["passes"] - len(run["token_ids"]) + 1)
    table(
        ["Budget, MiB", "Peak, 8 tokens", "Peak, 2,000 tokens", "Passes over the long prompt"], rows
    )
