"""Labelling 200 rows with SmolLM2-1.7B in 1.5 GiB, beside AirLLM and transformers in memory."""

import json
import sys
import time
from pathlib import Path

from benchmarks import contenders, machine, models
from benchmarks.report import GIB, against_fp32, log, summary, table

ROWS, PEER_ROWS, MEMORY = 200, 20, "1.5GiB"
BATCHES = {"AirLLM": (10, 20), "transformers in memory": (5, 20)}
PROMPT, LABELS = "Is this passage about functions? Answer yes or no.\n\n{text}", ("yes", "no")


def passages(folder: Path) -> list[str]:
    """From Python's reference, of 40 to 70 tokens. With the prompt a row has about 100."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = tokenizer.encode(models.prose()).ids
    return [tokenizer.decode(ids[300 * n : 300 * n + 40 + n * 7 % 31]) for n in range(ROWS)]


def peer(name: str, scratch: str, batch: int) -> dict[str, float]:
    """Left-padded batches in bf16, with logits for the last token only. Loading is not timed."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from benchmarks.worker import load_airllm

    folder = models.smol_folder()
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    if name == "AirLLM":
        model = load_airllm({"model": str(Path(scratch, "shards")), "scratch": scratch})
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    turns = [
        [{"role": "user", "content": PROMPT.format(text=t)}] for t in passages(folder)[:PEER_ROWS]
    ]
    turns.sort(key=lambda turn: len(turn[0]["content"]))  # which spares padding

    @torch.no_grad()
    def label(some: list) -> None:
        inputs = tokenizer.apply_chat_template(
            some, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        assert model(**inputs, logits_to_keep=1, use_cache=False).logits.isfinite().all()

    label(turns[:1])
    start = time.perf_counter()
    for first in range(0, PEER_ROWS, batch):
        label(turns[first : first + batch])
    return {"row_seconds": (time.perf_counter() - start) / PEER_ROWS}


def for_airllm(work: Path) -> Path:
    """A folder for its split, with `shards` in it: AirLLM needs an index."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder, scratch = models.smol_folder(), work / "airllm-smol"

    def shard() -> None:
        AutoTokenizer.from_pretrained(folder).save_pretrained(scratch / "shards")
        model = AutoModelForCausalLM.from_pretrained(folder)
        model.save_pretrained(scratch / "shards", max_shard_size="1GB")
        contenders.worker("airllm", scratch / "shards", scratch=scratch, load_only=True)

    return models.once(scratch, 8 * GIB, shard)


def main(work: Path, rounds: int) -> None:
    folder, source, scratch = models.smol_folder(), work / "passages.jsonl", for_airllm(work)
    source.write_text("".join(json.dumps({"text": text}) + "\n" for text in passages(folder)))

    def run(name: str, batch: int) -> float:
        command = [sys.executable, "-m", "benchmarks.classify", name, scratch, batch]
        return json.loads(contenders.output_of(command).splitlines()[-1])["row_seconds"]

    per_token = models.prompt_flops("1.7b", 2) - models.prompt_flops("1.7b", 1)
    sizes, results = dict(BATCHES), []
    for _ in range(rounds):
        for old in work.glob("labels.jsonl*"):
            old.unlink()
        machine.evict(folder)
        options = "--prompt", PROMPT, "--choices", ",".join(LABELS), "--memory", MEMORY
        ours = contenders.noria("batch", folder, source, "-o", work / "labels.jsonl", *options)
        result = ours | {"Noria": ours["seconds"] / ROWS, "flops": ours["tokens"] * per_token}
        log("Noria", result := result | machine.fp32_rates())
        for name, batches in sizes.items():
            times = {batch: run(name, batch) for batch in batches}
            sizes[name], result[name] = (min(times, key=times.get),), min(times.values())
        log("round", result)
        results.append(result)

    rows = [["Noria", "", summary(r["Noria"] for r in results), ""]]
    for name, (batch,) in sizes.items():
        ratio = summary(r[name] / r["Noria"] for r in results)
        rows.append([name, batch, summary(r[name] for r in results), ratio])
    table(["", "Best batch", "s/row", "x Noria"], rows)
    table(
        ["Noria", "Measured"],
        [
            ("Tokens computed", summary((r["tokens"] for r in results), ".0f")),
            *against_fp32(results),
            ("Peak RSS, GiB", summary(r["peak_memory"] / GIB for r in results)),
        ],
    )


if __name__ == "__main__":
    print("\n" + json.dumps(peer(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
