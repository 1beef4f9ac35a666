"""All the code that only a GPU can run. The tests put a simulated device in its place."""

import contextlib
from typing import Any

import torch

from noria.kernels.accelerated import multiply_runs
from noria.kernels.product import assemble
from noria.planning.device import Card
from noria.sizes import MIB

# Allowances, not measurements. ROCm goes by the name "cuda" in torch.
CARDS = {
    "cuda": Card("cuda", context_bytes=640 * MIB, host_bytes=1024 * MIB),
    "xpu": Card("xpu", context_bytes=640 * MIB, host_bytes=1024 * MIB, fused_attention=False),
    "mps": Card("mps", 256 * MIB, 256 * MIB, unified=True, fused_attention=False),
}


class Accelerator:
    multiply = staticmethod(multiply_runs)
    assemble = staticmethod(assemble)

    def __init__(self, device: torch.device) -> None:
        probe = torch.ones(8, 8, device=device)
        (probe @ probe).sum().item()  # the driver and BLAS are in RSS before a budget is made
        self.device = probe.device  # with its index
        self.copies: Any = torch.Stream(self.device)
        self._compute: Any = torch.accelerator.current_stream(self.device)
        kind = CARDS[device.type]
        is_nvidia = device.type == "cuda" and not torch.version.hip
        fused = is_nvidia and torch.cuda.get_device_capability(self.device) >= (8, 0)
        self.card = Card(
            str(self.device), kind.context_bytes, kind.host_bytes // 2, kind.unified, fused
        )

    def compute(self) -> Any:
        """The caller's stream. If that changes, the new one takes over what the old one awaited."""
        if (stream := torch.accelerator.current_stream(self.device)) != self._compute:
            stream.wait_stream(self._compute)
            self._compute = stream
        return stream

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Memory that work queued on the compute stream may still be using."""
        with torch.inference_mode(False):
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        with self.copies:
            target.copy_(source, non_blocking=True)

    def pin(self, address: int, nbytes: int) -> bool:
        """Pins our own pages: torch's pinned tensors are rounded up to a power of two."""
        if self.device.type != "cuda":
            return False
        with torch.cuda.device(self.device):
            if not int(torch.cuda.cudart().cudaHostRegister(address, nbytes, 1)):  # portable
                return True
        with contextlib.suppress(RuntimeError):  # the next launch reports that error, and clears it
            torch.ones(1, device=self.device).add_(1)
        return False

    def unpin(self, address: int) -> None:
        with torch.cuda.device(self.device):
            torch.cuda.cudart().cudaHostUnregister(address)

    def available(self) -> int:
        """What is free, and what this process's context holds."""
        if self.card.unified:
            return int(torch.mps.recommended_max_memory())
        self.trim()
        free, total = torch.accelerator.get_memory_info(self.device)
        return min(total, free + self.card.context_bytes // 2)

    def reserved(self) -> int:
        if self.card.unified:
            return int(torch.mps.driver_allocated_memory())
        return torch.accelerator.memory_reserved(self.device)

    def trim(self) -> None:
        torch.get_device_module(self.device).empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """The allocator, the driver, cuBLAS and Metal each say it in their own way."""
    signs = ("out of memory", "alloc_failed", "out_of_device_memory")
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
