"""Llama-3-8B's shapes with 6 GiB free: Noria beside AirLLM, accelerate and llama.cpp."""

from functools import partial
from pathlib import Path

from benchmarks import contenders, machine, models
from benchmarks.report import GIB, log, summary, table

FREE, BUDGET = 6 * GIB, int(5.5 * GIB)
# accelerate's limit counts weights alone, and it needs room beside them for the 1 GB head.
ACCELERATE_BUDGET = "4GiB"


def main(work: Path, rounds: int) -> None:
    builds = contenders.llama_builds()
    model, gguf = models.checkpoint(work, "8b"), models.gguf_file(work, "8b")
    split = work / "airllm-8b"
    models.once(  # AirLLM's split is made ahead, and not timed
        split,
        models.weight_bytes("8b"),
        lambda: contenders.worker("airllm", model, scratch=split, load_only=True),
    )
    job = {"prompt": 512, "tokens": 3}
    runs = {
        "Noria": lambda: contenders.worker(
            "noria", model, memory=BUDGET, prompt=512, tokens=8, sixteen=True
        ),
        "AirLLM": lambda: contenders.worker("airllm", model, scratch=split, **job),
        "accelerate": lambda: contenders.worker(
            "accelerate", model, memory=ACCELERATE_BUDGET, scratch=work / "offload", **job
        ),
    }
    runs |= {
        name: partial(contenders.llama_cpp, path, gguf, **job) for name, path in builds.items()
    }
    results = []
    machine.evict(work)
    with machine.only_free(FREE):
        for _ in range(rounds):
            result = {"fp32": machine.fp32_rate(), "disk": machine.disk_rate(model)}
            for name, run in runs.items():
                machine.evict(work)
                result[name] = run()
                if name == "Noria":  # the disk's rate drifts, so take it on both sides
                    result["disk"] = (result["disk"] + machine.disk_rate(model)) / 2
            rate = int(result["disk"])
            plan = contenders.noria("plan", model, "--memory", BUDGET, "--disk-rate", rate)
            result["plan"] = plan["seconds_per_token"]
            log("round", result)
            results.append(result)
    _report(results, list(runs))


def _report(results: list[dict], names: list[str]) -> None:
    def cell(figure, form=".2f"):
        return summary(map(figure, results), form)

    def row(name):
        for field in ("token_seconds", "prompt_seconds", "cold_seconds"):
            yield cell(lambda r, f=field: r[name][f], ".2f" if field == "token_seconds" else ".1f")
            yield (
                cell(lambda r, f=field: r[name][f] / r["Noria"][f], ".1f")
                if name != "Noria"
                else ""
            )

    header = [
        "",
        "s/token",
        "x Noria",
        "512-token prompt, s",
        "x Noria",
        "Cold start, s",
        "x Noria",
    ]
    table(header, ([name, *row(name)] for name in names))

    def read_rate(r):
        return r["Noria"]["token_bytes"] / r["Noria"]["token_seconds"]

    def flops(r):
        return models.prompt_flops("8b", 512) / r["Noria"]["prompt_seconds"]

    table(
        ["Noria against the limits", "Measured"],
        [
            ("The disk's best direct-read rate, GB/s", cell(lambda r: r["disk"] / 1e9)),
            ("Read per token, GB", cell(lambda r: r["Noria"]["token_bytes"] / 1e9)),
            (
                "Decoding, as a share of the disk's rate",
                cell(lambda r: read_rate(r) / r["disk"], ".0%"),
            ),
            (
                "Budget not holding weights, GiB",
                cell(lambda r: (BUDGET - r["Noria"]["resident_bytes"]) / GIB),
            ),
            ("A pass over 16 tokens against one", cell(lambda r: r["Noria"]["sixteen_ratio"])),
            ("The best fp32 product, GFLOP/s", cell(lambda r: r["fp32"] / 1e9, ".0f")),
            ("512-token prompt, as a share of that", cell(lambda r: flops(r) / r["fp32"], ".0%")),
            (
                "`plan` against measured s/token",
                cell(lambda r: r["plan"] / r["Noria"]["token_seconds"] - 1, "+.0%"),
            ),
            ("Peak RSS, GiB", cell(lambda r: r["Noria"]["peak_bytes"] / GIB)),
            ("Written to disk, bytes", cell(lambda r: r["Noria"]["written_bytes"], ".0f")),
        ],
    )
