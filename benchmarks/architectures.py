"""Every model type in transformers, tiny and streamed, against transformers in memory."""

import contextlib
import sys
import tempfile
import textwrap
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.report import log, table

PAGE = Path(__file__).parent.parent / "docs" / "architectures.md"
INTRODUCTION = """\
# Supported models

`python -m benchmarks architectures` wrote this page, with transformers {version}.

It saves a tiny random checkpoint of each type in shards, and streams most of it. A type is equal if
its fp32 logits are within 0.0001 of transformers' for a prompt and four decode steps, its greedy
answer is the same, and in bf16 it errs at most twice as much as transformers. "No reference" means
that the tiny model does not run on text in transformers itself, so nothing could be compared.

The same tolerance holds for ragged rows that are generated and scored together, each against a run
of its own, for a prompt that is taken in parts, and for a turn that goes on from a cache. A mark
says that a type also does this, within that tolerance:

| Mark | Meaning |
| --- | --- |
| ᵖ | Its rows are [packed](batch.md#how-rows-share-a-pass) |
| ˢ | Its KV cache can be [spilled](memory.md#long-contexts) |
| ᵈ | It takes [drafts](drafts.md) |
| ᵗ | It [trains](training.md): the loss and LoRA's gradients are PEFT's |
"""


def main(work: Path, rounds: int) -> None:
    """One round is enough, since every model is seeded."""
    import transformers

    from tests.architectures import WITH_IMAGE, Outcome
    from tests.tiny_configs import CAUSAL_TYPES, IMAGE_TYPES

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    groups = {
        "Causal language models": _sweep(work, CAUSAL_TYPES),
        "Other image-text models, on text": _sweep(work, IMAGE_TYPES),
        "With an image in the prompt": _sweep(work, WITH_IMAGE, with_image=True),
    }
    header, counts = ["", "Types", *(outcome.capitalize() for outcome in Outcome)], []
    for title, results in groups.items():
        tally = Counter(result.outcome for result in results.values())
        counts.append([title, len(results), *(tally[outcome] for outcome in Outcome)])
    table(header, counts)

    with PAGE.open("w", encoding="utf-8") as page, contextlib.redirect_stdout(page):
        print(INTRODUCTION.format(version=transformers.__version__))
        table(header, counts)
        for title, results in groups.items():
            equal = [name for name, result in results.items() if result.outcome is Outcome.EQUAL]
            marked = (f"`{name}`{_marks(results[name])}" for name in equal)
            listing = f"Equal: {', '.join(marked)}."
            print(f"## {title}\n\n{textwrap.fill(listing, 100, break_on_hyphens=False)}\n")
            if rows := _remarks(results):
                table(["Types", "Outcome", "Why"], rows)
    PAGE.write_text(PAGE.read_text("utf-8").rstrip() + "\n", "utf-8")

    faults = {
        name
        for results in groups.values()
        for name, result in results.items()
        if result.outcome in (Outcome.WRONG, Outcome.ERROR)
    }
    if faults:
        sys.exit(f"Noria is wrong or fails on {', '.join(sorted(faults))}. See {PAGE}.")


def _sweep(work: Path, model_types: Sequence[str], with_image: bool = False) -> dict[str, Any]:
    from tests.architectures import check

    results = {}
    for model_type in model_types:
        with (
            tempfile.TemporaryDirectory(dir=work) as folder,
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(sys.stderr),  # some models print
        ):
            result = results[model_type] = check(model_type, Path(folder), with_image)
        log(model_type, vars(result))
    return results


def _marks(result: Any) -> str:
    return "ᵖ" * result.packs + "ˢ" * result.spills + "ᵈ" * result.guesses + "ᵗ" * result.trains


def _remarks(results: dict[str, Any]) -> list[list[str]]:
    """Types with the same outcome and reason share a row."""
    names = defaultdict(list)
    for name, result in results.items():
        if result.reason:
            reason = textwrap.shorten(result.reason, 150, placeholder=" …").replace("|", "\\|")
            names[result.outcome, reason].append(f"`{name}`")
    return [[", ".join(names[key]), *key] for key in sorted(names)]
