"""`noria serve` with SmolLM2-1.7B in 1.5 GiB: eight clients at once against one."""

import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import models
from benchmarks.prompts import MIXED
from benchmarks.report import GIB, log, summary, table

TOKENS = 48


def measure(prompts: list[str]) -> dict[str, float]:
    """From the first call to the last answer, on a new server with its default options."""
    import openai

    command = [sys.executable, "-m", "noria", "serve", models.smol_folder(), "--port", "0"]
    command += ["--memory", "1.5GiB", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http\S+", line)))
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=url, api_key="none", http_client=direct)

            def ask(prompt: str, tokens: int = TOKENS) -> int:
                turns = [{"role": "user", "content": prompt}]
                call = {"messages": turns, "max_tokens": tokens, "temperature": 0}
                return client.chat.completions.create(model="smol", **call).usage.completion_tokens

            ask("Hello", 2)  # the first pass loads the resident weights
            start = time.perf_counter()
            with ThreadPoolExecutor(len(prompts)) as pool:
                rate = sum(pool.map(ask, prompts)) / (time.perf_counter() - start)
            status = Path(f"/proc/{server.pid}/status").read_text()
            return {"rate": rate, "peak": 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1])}
        finally:
            server.terminate()


def main(work: Path, rounds: int) -> None:
    results = []
    for number in range(rounds):
        results.append({1: measure([MIXED[number % len(MIXED)]]), 8: measure(MIXED)})
        log("round", results[-1])
    table(
        ["Clients", "Tokens/s in all", "x one", "Peak RSS, GiB"],
        (
            [
                count,
                summary(r[count]["rate"] for r in results),
                summary((r[count]["rate"] / r[1]["rate"] for r in results), ".1f"),
                summary(r[count]["peak"] / GIB for r in results),
            ]
            for count in (1, 8)
        ),
    )
