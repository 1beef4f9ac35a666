"""Starts each contender in a fresh process."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

THREADS = psutil.cpu_count(logical=False)


def output_of(command: list[object], stdin: str = "") -> str:
    done = subprocess.run([*map(str, command)], input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command} failed with {done.returncode}:\n{done.stderr[-3000:]}")
    return done.stdout


def worker(contender: str, model: Path, **job: object) -> dict[str, float]:
    # Only the model's files are meant to be cold, and the last contender may have evicted these.
    output_of([sys.executable, "-c", "from transformers import AutoTokenizer, LlamaForCausalLM"])
    job |= {"contender": contender, "model": model, "started": time.time()}
    output = output_of([sys.executable, "-m", "benchmarks.worker", json.dumps(job, default=str)])
    return json.loads(output.splitlines()[-1])


def noria(*arguments: object, stdin: str = "", device: str | None = "cpu") -> dict[str, Any]:
    options = ["--device", device, "--json"] if device else ["--json"]
    return json.loads(output_of([sys.executable, "-m", "noria", *arguments, *options], stdin))


def llama_builds() -> dict[str, str]:
    """Each build's name and llama-bench, from LLAMA_BENCH="name=path,name=path" or from PATH."""
    builds = {}
    for entry in os.environ.get("LLAMA_BENCH", "llama-bench").split(","):
        name, _, program = entry.rpartition("=")
        if not (path := shutil.which(program)):
            raise SystemExit(f"Cannot find {program}. Put llama-bench on PATH, or in LLAMA_BENCH.")
        builds[f"llama.cpp, {name}" if name else "llama.cpp"] = path
    return builds


def llama_bench(
    program: str, model: Path, prompt: int, tokens: int, warm_up: bool = False, options: tuple = ()
) -> list[float]:
    """Seconds for the prompt, if there is one, then for all the tokens, if there are any."""
    command = [program, "-m", model, "-p", prompt, "-n", tokens, "-t", THREADS, *options]
    command += ["-r", 1, "-o", "json", *([] if warm_up else ["--no-warmup"])]
    return [test["avg_ns"] / 1e9 for test in json.loads(output_of(command))]


def llama_cpp(program: str, model: Path, prompt: int, tokens: int) -> dict[str, float]:
    start = time.time()
    llama_bench(program, model, 32, 0)
    cold_seconds = time.time() - start
    prompt_seconds, seconds = llama_bench(program, model, prompt, tokens)
    return {
        "cold_seconds": cold_seconds,
        "prompt_seconds": prompt_seconds,
        "token_seconds": seconds / tokens,
    }
