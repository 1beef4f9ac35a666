"""What a budget buys: the bytes that stay, the bytes that stream, and the speed that follows."""

import math
from dataclasses import dataclass, replace

from noria.planning.budget import SHORT_CONTEXT, Budget
from noria.planning.footprint import PassShape

ASSUMED_DISK_RATE = 2e9  # an ordinary NVMe disk
# For a card that is not here: a modest one, on 16 lanes of PCIe 3.
ASSUMED_CARD_RATES = 250e9, 10e12, 12e9
# Measured on Llama shapes: transformers' Python and small operators, between the products.
_LAYER_SECONDS = 0.6e-3
# The share of the second slowest stage that the slowest does not hide. They compete for memory
# bandwidth, and the rings are finite.
_UNHIDDEN = 0.15


@dataclass(frozen=True)
class Rates:
    disk: float  # bytes per second, read directly
    compute: float  # bytes of weights per second, multiplied with one token
    flops: float  # per second, with many tokens
    copy: float = math.inf  # bytes per second, from RAM to the device


@dataclass(frozen=True)
class Point:
    memory: int
    seconds_per_token: float


@dataclass(frozen=True)
class Plan:
    """Sizes are in bytes. Speeds are estimates, for one sequence of `context` tokens."""

    model: str
    architecture: str
    dtype: str
    parameters: int
    model_bytes: int
    download_bytes: int  # still to fetch
    memory: int
    min_memory: int
    context: int
    resident_bytes: int  # in RAM and on the device
    streamed_bytes_per_token: int  # from the disk
    seconds_per_token: float
    prompt_tokens_per_second: float
    limit: str  # "disk", "copy" or "compute"
    disk_rate: float  # bytes per second
    curve: tuple[Point, ...]  # from the least budget to one that holds the model
    device: str = "cpu"
    device_memory: int = 0
    min_device_memory: int = 0
    device_resident_bytes: int = 0
    copied_bytes_per_token: int = 0  # to the device
    copy_rate: float | None = None
    device_measured: bool = True  # False for a card that is not here, whose rates are assumed


@dataclass(frozen=True)
class Decoding:
    resident_bytes: int  # in tiles
    device_bytes: int  # of those
    streamed_bytes: int
    disk_seconds: float
    copy_seconds: float
    compute_seconds: float

    @property
    def seconds(self) -> float:
        _, shorter, longer = sorted((self.disk_seconds, self.copy_seconds, self.compute_seconds))
        return longer + _UNHIDDEN * shorter

    @property
    def limit(self) -> str:
        stages = {"compute": self.compute_seconds, "copy": self.copy_seconds}
        stages["disk"] = self.disk_seconds
        return max(stages, key=stages.__getitem__)


def estimate_decoding(budget: Budget, context: int, rates: Rates) -> Decoding:
    tiling = budget.tiling
    placement = budget.place(budget.needs(PassShape(1, 1, context)), f"{context} tokens")
    host, device = budget.tile_bytes(placement)
    streamed = max(0, tiling.scanned_bytes - host - device)
    copy = (tiling.scanned_bytes - device) / rates.copy
    compute = tiling.scanned_bytes / rates.compute + budget.model.layers * _LAYER_SECONDS
    return Decoding(host + device, device, streamed, streamed / rates.disk, copy, compute)


def scanned_weights(budget: Budget) -> int:
    return sum(matrix.rows * matrix.cols for matrix in budget.tiling.matrices if matrix.scanned)


def estimate_prompt_rate(budget: Budget, decoding: Decoding, rates: Rates) -> float:
    """Tokens per second, on a prompt of 512."""
    return 512 / max(decoding.seconds, 2 * 512 * scanned_weights(budget) / rates.flops)


def speed_curve(budget: Budget, context: int, rates: Rates, steps: int = 8) -> tuple[Point, ...]:
    least = budget.least(budget.short_needs(max(context, SHORT_CONTEXT)))
    span = budget.tiling.total_span + budget.cushion
    totals = {least + span * step // steps for step in range(steps + 1)}
    return tuple(
        Point(total, estimate_decoding(replace(budget, total=total), context, rates).seconds)
        for total in sorted(totals | {budget.total})
    )
