"""SmolLM2-1.7B with all of it in memory, beside llama.cpp on a bf16 GGUF of the same shapes."""

from pathlib import Path

from benchmarks import contenders, models
from benchmarks.report import log, summary, table

TOKENS = 64


def main(work: Path, rounds: int) -> None:
    model, gguf = models.smol_folder(), models.gguf_file(work, "1.7b")
    ours, theirs, nbytes = [], [], []
    for _ in range(3 * rounds):  # short runs, and memory bandwidth is noisy on shared hosts
        run = contenders.noria(
            "run", model, "Why is the sky blue?", "--memory", "5.5GiB", "--max-tokens", TOKENS + 1
        )
        decoded = len(run["token_ids"]) - 1
        ours.append(decoded / run["stats"]["decode_seconds"])
        nbytes.append(run["stats"]["decode_bytes_read"] / decoded)
        theirs.append(TOKENS / contenders.llama_bench(gguf, 0, TOKENS, warm_up=True)[0])
        log("round", [ours[-1], theirs[-1]])
    ratios = (a / b for a, b in zip(ours, theirs, strict=True))
    table(
        ["Noria, tokens/s", "llama.cpp, tokens/s", "Noria's share of that", "Bytes read per token"],
        [
            [
                summary(ours, ".1f"),
                summary(theirs, ".1f"),
                summary(ratios, ".0%"),
                summary(nbytes, ".0f"),
            ]
        ],
    )
