"""SmolLM2-1.7B with all of it in memory, beside llama.cpp on a bf16 GGUF of the same shapes."""

from pathlib import Path

from benchmarks import contenders, models
from benchmarks.report import log, summary, table

TOKENS = 32


def main(work: Path, rounds: int) -> None:
    builds = contenders.llama_builds()
    model, gguf = models.smol_folder(), models.gguf_file(work, "1.7b")
    speeds, nbytes = {name: [] for name in ("Noria", *builds)}, []
    for _ in range(2 * rounds - 1):  # short runs, and memory bandwidth is noisy on shared hosts
        arguments = "--memory", "5.5GiB", "--max-tokens", TOKENS + 1, "--draft", "none"
        run = contenders.noria("run", model, "Why is the sky blue?", *arguments)
        decoded = len(run["token_ids"]) - 1
        speeds["Noria"].append(decoded / run["stats"]["decode_seconds"])
        nbytes.append(run["stats"]["decode_bytes_read"] / decoded)
        for name, path in builds.items():
            speeds[name].append(
                TOKENS / contenders.llama_bench(path, gguf, 0, TOKENS, warm_up=True)[0]
            )
        log("round", {name: values[-1] for name, values in speeds.items()})

    def share(values):
        return summary((a / b for a, b in zip(speeds["Noria"], values, strict=True)), ".0%")

    rows = ([name, summary(values, ".1f"), share(values)] for name, values in speeds.items())
    table(["", "Tokens/s", "Noria's share of that"], rows)
    print(f"Noria read {summary(nbytes, '.0f')} bytes per token.\n")
