"""The reference case in each of Noria's own formats, against its bf16 in the same memory."""

from pathlib import Path

from benchmarks import contenders, machine, models
from benchmarks.reference import BUDGET, FREE
from benchmarks.report import GIB, log, summary, table

# The 4-bit copy would fit in the reference budget, so it gets one in which it streams.
CASES = ("lossless", BUDGET), ("8bit", BUDGET), ("4bit", 3 * GIB)
TOKENS = 12


def compressed(work: Path, source: Path, name: str, target: str) -> Path:
    folder = work / f"{name}-{target}"
    arguments = "compress", source, "-o", folder, "--to", target, "--memory", "1GiB"
    return models.once(
        folder, 0, lambda: log("compress", contenders.noria(*arguments, device=None))
    )


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def main(work: Path, rounds: int) -> None:
    plain = models.checkpoint(work, "8b")
    folders = {target: compressed(work, plain, "llama-8b", target) for target, _ in CASES}
    results = []

    def run(folder: Path, memory: int) -> dict[str, float]:
        machine.evict(work)
        return contenders.worker("noria", folder, memory=memory, tokens=TOKENS)

    machine.evict(work)
    with machine.only_free(FREE):
        for _ in range(rounds):
            result = {"disk": machine.disk_rate(folders["4bit"])}
            for target, memory in CASES:
                if f"bf16 {memory}" not in result:
                    result[f"bf16 {memory}"] = run(plain, memory)
                result[target] = run(folders[target], memory)
            log("round", result)
            results.append(result)

    def row(label: str, key: str, folder: Path, memory: int) -> list[str]:
        seconds = [r[key]["token_seconds"] for r in results]
        base = [r[f"bf16 {memory}"]["token_seconds"] for r in results]
        return [
            label, f"{memory / GIB:g}", f"{size_of(folder) / size_of(plain):.1%}",
            summary(r[key]["token_bytes"] / 1e9 for r in results), summary(seconds),
            summary(b / s for b, s in zip(base, seconds, strict=True)),
            summary(r[key]["peak_bytes"] / GIB for r in results),
        ]  # fmt: skip

    rows = [row("bf16", f"bf16 {memory}", plain, memory) for memory in (BUDGET, 3 * GIB)]
    rows += [row(target, target, folders[target], memory) for target, memory in CASES]
    header = ["Format", "Budget, GiB", "Size", "GB read per token", "s/token", "x bf16"]
    table([*header, "Peak RSS, GiB"], rows)
    print(f"The disk read at {summary(r['disk'] / 1e9 for r in results)} GB/s.\n")
