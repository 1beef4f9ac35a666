"""Qwen3-30B-A3B's layer shapes with 6 GiB free: Noria beside accelerate and llama.cpp."""

from pathlib import Path

from benchmarks import contenders, machine, moe_models
from benchmarks.reference import ACCELERATE_BUDGET, BUDGET, FREE
from benchmarks.report import log, summary, table

TOKENS = 48


def main(work: Path, rounds: int) -> None:
    builds = contenders.llama_builds()
    model, gguf = moe_models.checkpoint(work, "qwen3-moe"), moe_models.qwen_gguf(work)
    config = moe_models.CONFIGS["qwen3-moe"]
    expert_bytes = 6 * config["hidden_size"] * config["moe_intermediate_size"]
    routed = expert_bytes * config["num_experts_per_tok"] * config["num_hidden_layers"]
    results, offload = [], {"memory": ACCELERATE_BUDGET, "scratch": work / "offload"}
    machine.evict(work)
    with machine.only_free(FREE):
        for _ in range(rounds):
            before = machine.disk_rate(model)
            ours = contenders.worker("noria", model, memory=BUDGET, tokens=TOKENS)
            disk = (before + machine.disk_rate(model)) / 2
            seconds = {"Noria": ours["token_seconds"]}
            for name, program in builds.items():  # after a prompt of 32, as for the others
                machine.evict(work)
                seconds[name] = contenders.llama_bench(program, gguf, 32, TOKENS)[1] / TOKENS
            machine.evict(work)
            peer = contenders.worker("accelerate", model, tokens=2, **offload)
            seconds["accelerate"] = peer["token_seconds"]
            machine.evict(work)
            results.append({"seconds": seconds, "disk": disk, "bytes": ours["token_bytes"]})
            log("round", results[-1])

    def cell(figure, form=".2f"):
        return summary(map(figure, results), form)

    table(
        ["", "s/token", "x Noria"],
        (
            [
                name,
                cell(lambda r, name=name: r["seconds"][name], ".3f"),
                cell(lambda r, name=name: r["seconds"][name] / r["seconds"]["Noria"], ".1f"),
            ]
            for name in results[0]["seconds"]
        ),
    )
    busy = cell(lambda r: r["bytes"] / r["seconds"]["Noria"] / r["disk"], ".0%")
    table(
        ["Noria against the limits", "Measured"],
        [
            ("The disk's best direct-read rate, GB/s", cell(lambda r: r["disk"] / 1e9)),
            ("Expert hit rate", cell(lambda r: 1 - r["bytes"] / routed, ".0%")),
            ("Decoding, as a share of the disk's rate", busy),
        ],
    )
