"""From the `device` that a caller names to an accelerator, or to the CPU."""

import os
import warnings

import torch

from noria.errors import NoriaError, first_line
from noria.modeling.options import Options
from noria.planning.device import Card
from noria.streaming.accelerator import CARDS, Accelerator


def open_device(options: Options) -> Accelerator | None:
    """None for the CPU."""
    if isinstance(options.device, Accelerator):
        return options.device
    device = _choose(options)
    if device.type == "cpu":
        if options.device_memory is not None:
            warnings.warn(
                f"{options.name('device_memory')} has no effect, since the device is the CPU.",
                stacklevel=2,
            )
        return None
    if problem := _absence(device):
        raise NoriaError(f"Cannot compute on {device}: {problem}. Set the device to cpu or auto.")
    try:
        return Accelerator(device)
    except RuntimeError as error:  # a card that is full, or too old for this build of torch
        if str(options.device).lower() != "auto":
            raise NoriaError(f"Cannot use {device}: {first_line(error)}.") from error
        warnings.warn(f"Noria will use the CPU, not {device}: {first_line(error)}.", stacklevel=2)
        return None


def absent_card(options: Options) -> Card | None:
    """The card that a plan is for, if this machine does not have it."""
    if isinstance(options.device, Accelerator):
        return None
    device = _choose(options)
    if device.type == "cpu" or not _absence(device):
        return None
    if options.device_memory is None and not CARDS[device.type].unified:
        raise NoriaError(
            f"There is no {device} here. To plan for one, give {options.name('device_memory')}."
        )
    return CARDS[device.type]


def _choose(options: Options) -> torch.device:
    name = str(options.device).strip().lower()
    if name == "auto":
        name = os.environ.get("NORIA_DEVICE", "").strip().lower() or name
    if name == "auto":
        return _best()
    kind, _, index = name.partition(":")
    if kind.isdecimal():
        kind, index = _best().type.replace("cpu", "cuda"), kind
    if kind not in ("cpu", *CARDS) or not (index == "" or (index.isdecimal() and len(index) < 3)):
        raise NoriaError(
            f"The device cannot be {name!r}. Use auto, cpu, cuda (for ROCm too), xpu or mps, "
            "with a number if there are several, as in cuda:1."
        )
    return torch.device(kind, int(index)) if index else torch.device(kind)


def _best() -> torch.device:
    """The card with the most memory. Asking which has the most free would start each one."""
    kind = next((kind for kind in CARDS if torch.get_device_module(kind).is_available()), "cpu")
    module = torch.get_device_module(kind)
    if kind in ("cpu", "mps"):
        return torch.device(kind)
    sizes = [module.get_device_properties(i).total_memory for i in range(module.device_count())]
    current = module.current_device()  # a launcher may have given each process its own
    return torch.device(kind, current if sizes[current] == max(sizes) else sizes.index(max(sizes)))


def _absence(device: torch.device) -> str | None:
    module, built = torch.get_device_module(device), torch.accelerator.current_accelerator()
    if not module.is_available():
        if built is None or built.type != device.type:
            return f"torch {torch.__version__} was built without {device.type.upper()}"
        return "torch finds no such device, or no driver for it"
    count = module.device_count()
    return f"there are only {count}, numbered from 0" if (device.index or 0) >= count else None
