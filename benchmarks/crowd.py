"""64 answers at once in the reference case, beside one alone and llama-batched-bench."""

import json
from pathlib import Path

from benchmarks import contenders, machine, models
from benchmarks.reference import BUDGET, FREE
from benchmarks.report import GIB, log, summary, table

ROWS, PROMPT, TOKENS = 64, 16, 32
PEER_TOKENS = 8  # each step takes it about as long, and later ones a little longer


def llama_cpp(llama_bench: str, model: Path) -> float:
    program = Path(llama_bench).with_name("llama-batched-bench")
    options = (
        "-kvu", "-c", ROWS * (PROMPT + TOKENS), "-npp", PROMPT, "-ntg", PEER_TOKENS, "-npl", ROWS,
        "--output-format", "jsonl",
    )  # fmt: skip
    output = contenders.output_of([program, "-m", model, "-t", contenders.THREADS, *options])
    return json.loads(next(line for line in output.splitlines() if "speed_tg" in line))["speed_tg"]


def main(work: Path, rounds: int) -> None:
    builds = contenders.llama_builds()
    model, gguf, results = models.checkpoint(work, "8b"), models.gguf_file(work, "8b"), []
    machine.evict(work)
    with machine.only_free(FREE):
        for _ in range(rounds):
            alone = contenders.worker("noria", model, memory=BUDGET, tokens=8)
            ours = contenders.worker("noria", model, memory=BUDGET, rows=[ROWS, PROMPT, TOKENS])
            speeds = {
                "Noria, 64 rows": ours["decode_rate"],
                "Noria, one row": 1 / alone["token_seconds"],
            }
            log("Noria", speeds | ours)
            for name, program in builds.items():
                speeds[f"{name}, 64 rows"] = llama_cpp(program, gguf)
                machine.evict(work)
            log("round", speeds)
            results.append((speeds, ours))
    table(
        ["", "Tokens/s while decoding", "Noria's 64 rows, x that"],
        (
            [
                name,
                summary(s[name] for s, _ in results),
                summary((s["Noria, 64 rows"] / s[name] for s, _ in results), ".1f"),
            ]
            for name in results[0][0]
        ),
    )
    print(f"Peak RSS was {summary(ours['peak_bytes'] / GIB for _, ours in results)} GiB.\n")
