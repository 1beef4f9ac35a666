"""Two ranks against one process, each with a simulated disk of 400 MB/s: SmolLM2-1.7B in 1 GiB."""

import json
import os
import sys
import threading
import time
from pathlib import Path

from benchmarks import contenders, machine, models
from benchmarks.report import GIB, log, summary, table

MEMORY, DISK_RATE, TOKENS = GIB, 400e6, 4


def slow_the_disk() -> None:
    """This process's reads end when they would if one disk served them in turn."""
    from noria.system import Handle

    read, lock, free_at = Handle.read, threading.Lock(), [0.0]

    def slowly(handle: Handle, target: memoryview, offset: int) -> int:
        with lock:
            end = free_at[0] = max(free_at[0], time.perf_counter()) + len(target) / DISK_RATE
        count = read(handle, target, offset)
        time.sleep(max(0.0, end - time.perf_counter()))
        return count

    Handle.read = slowly


def decode(folder: str) -> None:
    import torch

    import noria
    from benchmarks.worker import proc

    ranks = int(os.environ.get("WORLD_SIZE", 1))
    torch.set_num_threads(max(1, contenders.THREADS // ranks))
    slow_the_disk()
    model = noria.load(folder, memory=MEMORY // ranks, device="cpu", tensor_parallel=ranks > 1)
    ids = torch.randint(40000, (1, 4 + TOKENS), generator=torch.Generator().manual_seed(0))
    cache = model(ids[:, :3], logits_to_keep=1).cache
    model(ids[:, 3:4], cache=cache)
    start, before = time.perf_counter(), proc("io", "read_bytes")
    for place in range(4, 4 + TOKENS):
        model(ids[:, place : place + 1], cache=cache)
    seconds, nbytes = time.perf_counter() - start, proc("io", "read_bytes") - before
    os.write(1, (json.dumps([seconds / TOKENS, nbytes / TOKENS]) + "\n").encode())


def main(work: Path, rounds: int) -> None:
    from tests.isolated import TORCHRUN, isolated

    folder, results = models.smol_folder(), []
    launchers = {"One process": [sys.executable], "Two ranks": [*TORCHRUN, "--nproc-per-node", 2]}
    for _ in range(rounds):
        results.append({})
        for name, launcher in launchers.items():
            machine.evict(folder)
            lines = contenders.output_of(isolated(*launcher, "-m", __name__, folder)).splitlines()
            results[-1][name] = [max(each) for each in zip(*map(json.loads, lines), strict=True)]
        log("round", results[-1])
    table(
        ["", "s/token", "x one process", "GB a token, the most of any rank", "Of one process's"],
        (
            [
                name,
                summary(r[name][0] for r in results),
                summary(r["One process"][0] / r[name][0] for r in results),
                summary(r[name][1] / 1e9 for r in results),
                summary((r[name][1] / r["One process"][1] for r in results), ".1%"),
            ]
            for name in launchers
        ),
    )


if __name__ == "__main__":
    decode(sys.argv[1])
