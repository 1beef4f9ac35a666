"""The options that commands share, and the process-wide settings that go with them."""

import gc
import os
from typing import TYPE_CHECKING, Annotated

import typer

from noria import system
from noria.sizes import parse_size
from noria.streaming.trace import Trace

if TYPE_CHECKING:
    from noria.modeling.options import Options

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub id, a checkpoint's folder or a GGUF file.")
]
Memory = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="The most that the whole process may hold, such as 6GiB or 50%.",
        show_default="75% of what is available",
    ),
]
Threads = Annotated[
    int | None,
    typer.Option(min=1, max=1024, help="Threads to compute on.", show_default="one per core"),
]
Device = Annotated[str, typer.Option(help="Where to compute: auto, cpu, cuda, cuda:N, xpu or mps.")]
DeviceMemory = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="The most to take of the GPU's memory, its context included.",
        show_default="90% of what is free",
    ),
]
Dtype = Annotated[
    str | None, typer.Option(help="bfloat16, float16 or float32.", show_default="the checkpoint's")
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Let code that comes with the model run.")
]
Raw = Annotated[bool, typer.Option("--raw", help="Skip the chat template.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def start(
    memory: str | None,
    threads: int | None,
    device: str,
    dtype: str | None,
    revision: str | None,
    trust_remote_code: bool,
    trace: Trace | None = None,
    *,
    device_memory: str | None = None,
) -> "Options":
    """Sets the process up, and imports torch and transformers."""
    if memory is not None:
        parse_size(memory, "--memory", system.available_memory)  # fail before the slow imports
    system.map_large_allocations()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("HF_HUB_DISABLE_XET", "1")  # its buffers are outside any budget
    with system.without_collection():
        import torch

        from noria.modeling import loader, options  # noqa: F401

        gc.freeze()

    if threads:
        torch.set_num_threads(threads)
    chosen = memory, device, dtype, revision, None, trust_remote_code, device_memory
    return options.Options(*chosen, whole_process=True, trace=trace)


def format_speed(seconds_per_token: float) -> str:
    rate = 1 / seconds_per_token
    if rate < 1:
        return f"{rate:.2g} tokens/s ({seconds_per_token:.1f} s/token)"
    return f"{rate:.1f} tokens/s"
