"""Llama-3-70B's and 405B's shapes, as sparse files, under --memory 1GiB. Says nothing of speed."""

from pathlib import Path

from benchmarks import contenders, models
from benchmarks.report import table


def main(work: Path, rounds: int) -> None:
    rows = []
    for size in ("70b", "405b"):
        model = models.checkpoint(work, size, sparse=True)
        least = contenders.noria("plan", model, "--memory", "1GiB")["min_memory"]
        run = contenders.noria(
            "run", model, "Why is the sky blue?", "--raw", "--memory", "1GiB", "--max-tokens", 1
        )
        stats = run["stats"]
        rows.append([
            size.upper(), f"{stats['bytes_read'] / 1e9:.0f}", len(run["token_ids"]),
            stats["peak_memory"] // 2**20, least // 2**20, f"{stats['load_seconds']:.1f}",
        ])  # fmt: skip
    table(["Shapes", "Read, GB", "Tokens", "Peak RSS, MiB", "Least budget, MiB", "Load, s"], rows)
