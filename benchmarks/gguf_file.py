"""Llama-3-8B's shapes as a Q4_K_M GGUF: Noria beside llama.cpp on the same file."""

import subprocess
from pathlib import Path

from benchmarks import contenders, machine, models
from benchmarks.report import GIB, log, summary, table

# Free memory, and tokens to time. With the first, half of the file fits beside a process.
CASES = {"Half fits": (3 * GIB, 6), "All fits": (8 * GIB, 24)}


def quantised(work: Path, llama_bench: str) -> Path:
    path = work / "llama-8b-Q4_K_M.gguf"

    def write() -> None:
        plain = work / "llama-8b.gguf"
        was_there, program = plain.exists(), Path(llama_bench).with_name("llama-quantize")
        command = [program, models.gguf_file(work, "8b"), path, "Q4_K_M"]
        subprocess.run(command, check=True, capture_output=True)
        if not was_there:
            plain.unlink()

    return models.once(path, models.weight_bytes("8b") * 4 // 3, write)


def main(work: Path, rounds: int) -> None:
    builds = contenders.llama_builds()
    path, rows = quantised(work, next(iter(builds.values()))), []
    for case, (free, tokens) in CASES.items():
        results = []
        machine.evict(work)
        with machine.only_free(free):
            for _ in range(rounds):
                machine.evict(path)
                ours = contenders.worker("noria", path, memory=free - GIB // 4, tokens=tokens)
                result = {"Noria": ours["token_seconds"]}
                for name, program in builds.items():
                    # Repacking copies the weights, and is faster only where the copy fits.
                    machine.evict(path)
                    options = () if case == "All fits" else ("--repack", 0)
                    result[name] = (
                        contenders.llama_bench(program, path, 32, tokens, options=options)[1]
                        / tokens
                    )
                log(case, result | ours)
                results.append(result | {"share": ours["resident_bytes"] / path.stat().st_size})
        resident = summary((r["share"] for r in results), ".0%")
        for name in builds:
            cells = (summary((r[who] for r in results), ".3f") for who in ("Noria", name))
            speed = summary(r[name] / r["Noria"] for r in results)
            rows.append([f"{case}: {free // GIB} GiB free", resident, name, *cells, speed])
    table(
        ["", "Resident in Noria", "Peer", "Noria, s/token", "Peer, s/token", "Noria's speed, x"],
        rows,
    )
