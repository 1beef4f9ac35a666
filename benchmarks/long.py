"""Long prompts and long jobs: a 10,000-token prompt, a KV cache of four budgets, 100,000 rows."""

import json
from pathlib import Path

from benchmarks import contenders, machine, models
from benchmarks.report import GIB, log, summary, table

MIB = 2**20


def main(work: Path, rounds: int) -> None:
    from tests.checkpoints import write_checkpoint, write_tokenizer

    # Little but a KV cache, of 512 KiB a token.
    wide = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 64, "head_dim": 256}
    wide |= {"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 2**14}
    cache = models.once(
        work / "wide-kv", GIB, lambda: write_checkpoint(work / "wide-kv", vocab_size=49152, **wide)
    )
    cases = [
        ("4 layers of the 8B shapes", models.checkpoint(work, "8b-4"), 10_000, 1536, 2**14),
        ("A tiny model with a wide cache", models.with_tokenizer(cache), 5120, 640, 2**19),
    ]
    rows = []
    for name, model, tokens, memory, per_token in cases:
        runs = []
        for _ in range(rounds):
            machine.evict(model)
            options = "--raw", "--max-tokens", 1, "--memory", memory * MIB
            run = contenders.noria("run", model, "-", *options, stdin=models.text_of(model, tokens))
            log(name, run)
            runs.append(run["stats"])
        rows.append([
            name, run["prompt_tokens"], tokens * per_token >> 20, memory,
            summary((r["peak_memory"] / MIB for r in runs), ".0f"), runs[0]["passes"],
            summary((r["prefill_seconds"] for r in runs), ".0f"),
            summary((r["stall_seconds"] / r["prefill_seconds"] for r in runs), ".1%"),
        ])  # fmt: skip
    header = ["", "Tokens", "KV cache, MiB", "Budget, MiB", "Peak RSS, MiB", "Passes", "Seconds"]
    table([*header, "Waiting for the disk"], rows)

    tiny, rows = write_tokenizer(write_checkpoint(work / "tiny", num_hidden_layers=1)), []
    for count in (10_000, 100_000):
        for old in work.glob("many.jsonl*"):
            old.unlink()
        (work / "rows.jsonl").write_text(
            "".join(json.dumps({"text": f"{n:06}"}) + "\n" for n in range(count))
        )
        options = "-o", work / "many.jsonl", "--choices", "y,n", "--raw", "--memory", "1GiB"
        run = contenders.noria("batch", tiny, work / "rows.jsonl", *options)
        rows.append([f"{run['done']:,}", f"{run['seconds']:.1f}", run["peak_memory"] >> 20])
    table(["Rows", "Seconds", "Peak RSS, MiB"], rows)
