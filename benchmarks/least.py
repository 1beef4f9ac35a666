"""The largest shapes, as sparse files, in 1 or 2 GiB. Says nothing of speed."""

from pathlib import Path

from benchmarks import contenders, models, moe_models
from benchmarks.report import table


def main(work: Path, rounds: int) -> None:
    cases = {
        "Llama 3 70B": (models.checkpoint(work, "70b", sparse=True), "1GiB"),
        "Llama 3 405B": (models.checkpoint(work, "405b", sparse=True), "1GiB"),
        "DeepSeek-V3": (moe_models.checkpoint(work, "deepseek-v3", sparse=True), "2GiB"),
        "An n-gram table": (moe_models.checkpoint(work, "n-grams", sparse=True), "1GiB"),
    }
    rows = []
    for name, (model, memory) in cases.items():
        plan = contenders.noria("plan", model, "--memory", memory)
        run = contenders.noria(
            "run", model, "Why is the sky blue?", "--raw", "--memory", memory, "--max-tokens", 1
        )
        stats = run["stats"]
        assert len(run["token_ids"]) == 1
        rows.append([
            name, f"{plan['model_bytes'] / 1e9:.0f}", f"{stats['bytes_read'] / 1e9:.1f}", memory,
            stats["peak_memory"] >> 20, plan["min_memory"] >> 20, f"{stats['load_seconds']:.1f}",
        ])  # fmt: skip
    header = ["Shapes", "Weights, GB", "Read, GB", "`--memory`", "Peak RSS, MiB"]
    table([*header, "Least budget, MiB", "Load, s"], rows)
