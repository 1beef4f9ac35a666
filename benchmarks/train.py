"""A LoRA step of rank 16 on 512 tokens: the 8B shapes in 2 GiB, and 27B shapes on a device."""

import json
import sys
import time
from pathlib import Path

from benchmarks import contenders, machine, models
from benchmarks.report import GIB, log, summary, table

TOKENS, MEMORY = 512, 2 * GIB
# From the configs of Qwen3.5-27B and Gemma 3 27B, without their towers.
LARGE = {
    "qwen3_5_text": {
        "num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 17408, "head_dim": 256,
        "num_attention_heads": 24, "num_key_value_heads": 4, "vocab_size": 248320,
        "linear_num_key_heads": 16, "linear_num_value_heads": 48, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "gemma3_text": {
        "num_hidden_layers": 62, "hidden_size": 5376, "intermediate_size": 21504, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 16, "vocab_size": 262208,
        "sliding_window": 1024,
    },
}  # fmt: skip


def sparse_checkpoint(work: Path, kind: str, layers: int | None = None) -> Path:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = LARGE[kind] | ({"num_hidden_layers": layers} if layers else {})
    config, folder = (
        AutoConfig.for_model(kind, dtype="bfloat16", **settings),
        work / f"{kind}-{layers}",
    )
    with torch.device("meta"):
        shapes = {
            n: tuple(p.shape)
            for n, p in AutoModelForCausalLM.from_config(config).named_parameters()
        }
    models.write_shards(folder, json.loads(config.to_json_string()), shapes, sparse=True)
    return folder


def step(folder: str, device_memory: str = "") -> dict[str, float]:
    """As `noria train` takes it, with the optimiser's update."""
    from dataclasses import replace

    from noria import system
    from noria.cli.shared import start

    options = start(str(MEMORY), None, "cpu", None, None, False)
    import contextlib

    from noria.adapters.files import find_base_and_adapter
    from noria.modeling.loader import runtime_of
    from noria.training.examples import Example
    from noria.training.learner import Learner
    from noria.training.settings import Recipe
    from noria.training.start import trainable

    live = contextlib.nullcontext()
    if device_memory:
        from tests.simulated import LiveBytes, SimulatedDevice

        device = SimulatedDevice(copy_delay=0, compute_delay=0)
        options = replace(options, device=device, device_memory=int(device_memory), memory=6 * GIB)
        live = LiveBytes(device)
    ids = [n * 7919 % 40000 for n in range(TOKENS)]
    with trainable(
        find_base_and_adapter(folder, None, options)[0], None, Recipe(), options
    ) as wrapped:
        learner, runtime, began = (
            Learner(wrapped.get_base_model()),
            runtime_of(wrapped),
            time.perf_counter(),
        )
        with live:
            learner.loss([Example(ids, ids)], learns=True)
        learner.clip()
        learner.update(2e-4)
        result = {"seconds": time.perf_counter() - began, "stalled": runtime.stats().stall_seconds}
        if device_memory:
            kept = sum(p.nbytes for p in wrapped.parameters() if type(p).__name__ == "Parameter")
            return {"peak": live.peak + kept + device.card.context_bytes}
        return result | {"peak": system.peak_memory()}


def _in_a_process(*arguments: object) -> dict[str, float]:
    output = contenders.output_of([sys.executable, "-m", __name__, *arguments])
    return json.loads(output.splitlines()[-1])


def main(work: Path, rounds: int) -> None:
    import noria

    model, results = models.checkpoint(work, "8b"), []
    head = 2 * (TOKENS - 1) * 4096 * 128256
    flops = 3 * (models.prompt_flops("8b", TOKENS) + head)
    for _ in range(rounds):
        machine.evict(model)
        results.append(_in_a_process(model) | {"fp32": machine.fp32_rate()})
        log("round", results[-1])
    table(
        ["The 8B shapes", "Measured"],
        [
            ("A step, s", summary((r["seconds"] for r in results), ".0f")),
            ("The best fp32 product, GFLOP/s", summary((r["fp32"] / 1e9 for r in results), ".0f")),
            (
                "The step, as a share of that",
                summary((flops / r["seconds"] / r["fp32"] for r in results), ".0%"),
            ),
            (
                "Waiting for the disk",
                summary((r["stalled"] / r["seconds"] for r in results), ".1%"),
            ),
            ("Peak RSS, GiB", summary(r["peak"] / GIB for r in results)),
        ],
    )

    rows = []
    for kind in LARGE:
        card = {"device": "cuda", "device_memory": "64GiB", "memory": "16GiB", "rank": 16}
        whole, short = (noria.plan(sparse_checkpoint(work, kind, n), **card) for n in (None, 4))
        budget = min(short.min_device_memory, MEMORY)
        peak = _in_a_process(sparse_checkpoint(work, kind, 4), budget)["peak"]
        rows.append(
            [f"`{kind}`", *(nbytes >> 20 for nbytes in (whole.min_device_memory, budget, peak))]
        )
    table(
        ["27B shapes", "Least VRAM, MiB", "Budget for 4 of the layers, MiB", "Their peak, MiB"],
        rows,
    )


if __name__ == "__main__":
    print("\n" + json.dumps(step(*sys.argv[1:])))
