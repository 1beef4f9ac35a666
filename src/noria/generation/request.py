"""What the engine is asked, and what it answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from noria.errors import NoriaError

if TYPE_CHECKING:
    from noria.generation.grammar import Grammar


@dataclass(frozen=True, eq=False)
class Request:
    """Sampling follows the model's generation config in all that is not set here."""

    prompt: list[int]
    max_tokens: int = 1
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None  # without one, torch's global generator is used
    stop: tuple[str, ...] = ()
    stop_at_eos: bool = True
    grammar: "Grammar | None" = None
    continuations: Sequence[list[int]] = ()  # to score after the prompt, instead of generating
    images: Mapping[str, Any] | None = None  # what a processor made beside the prompt
    on_token: Callable[[int], None] | None = None

    @property
    def most_tokens(self) -> int:
        """The longest sequence that the model may see. The last token is never fed back."""
        return len(self.prompt) + max(map(len, self.continuations), default=self.max_tokens) - 1


@dataclass
class Result:
    request: Request
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str = "stop"  # or "length", if a limit cut the answer
    limit: str | None = None  # which one: "max_tokens", "context", "memory" or "device_memory"
    log_probabilities: list[float] = field(default_factory=list)  # of each continuation
    error: NoriaError | None = None


def branches(continuations: Sequence[list[int]]) -> dict[tuple[int, ...], list[int]]:
    """The fewest runs of tokens to feed after a prompt, each with the continuations it scores."""
    found: dict[tuple[int, ...], list[int]] = {}
    for number in sorted(range(len(continuations)), key=lambda n: -len(continuations[n])):
        fed = tuple(continuations[number][:-1])
        found.setdefault(next((b for b in found if b[: len(fed)] == fed), fed), []).append(number)
    return found


def not_finite() -> NoriaError:
    return NoriaError(
        "The model's logits are not finite. Its weights may be damaged, or it may overflow in "
        "this dtype: try --dtype float32."
    )
