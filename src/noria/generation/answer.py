"""One answer to one prompt, within the budget."""

import bisect
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel, StoppingCriteria, StoppingCriteriaList

from noria.errors import NoriaError, first_line
from noria.modeling.cache import appending_cache, has_standard_cache
from noria.modeling.loader import runtime_of
from noria.modeling.passes import too_long
from noria.modeling.runtime import Stats
from noria.modeling.shape import context_limit
from noria.planning.budget import SHORT_PROMPT
from noria.planning.footprint import PassShape


@dataclass(frozen=True)
class Answer:
    token_ids: list[int]
    finish_reason: str  # "stop", or "length" if a limit cut it
    limit: str | None  # which one: "max_tokens", "context", "memory" or "device_memory"
    prefill_seconds: float  # up to the first token
    decode_seconds: float
    after_prefill: Stats
    after_decode: Stats


def answer(
    model: PreTrainedModel,
    prompt: list[int],
    max_tokens: int,
    temperature: float | None = None,
    on_token: Callable[[int], None] = lambda token: None,
    stop_at_eos: bool = True,
    images: Mapping[str, Any] | None = None,
) -> Answer:
    """Samples as the model's generation config says, unless there is a `temperature`.

    `images` has what a processor made beside the prompt. Such a prompt is taken in one pass.
    """
    runtime = runtime_of(model)
    check_prompt(model, prompt)
    context = context_limit(model) or 2**62

    def memory_is_full(tokens: int) -> bool:
        return not runtime.budget.fits(runtime.needs(PassShape(1, 1, len(prompt) + tokens)))

    # The last token is never fed back, so it takes no room.
    memory = (
        "device_memory" if runtime.stage and not runtime.stage.device.card.unified else "memory"
    )
    limits = {
        "max_tokens": max_tokens,
        "context": context - len(prompt) + 1,
        memory: max(1, bisect.bisect_left(range(min(max_tokens, 2**40)), True, key=memory_is_full)),
    }
    limit = min(limits, key=limits.__getitem__)

    options: dict[str, Any] = {"max_new_tokens": limits[limit], "max_length": None}
    options |= {"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
    options |= {"cache_implementation": None}
    if hasattr(model.config.get_text_config(), "use_cache"):
        options["use_cache"] = True  # checkpoints often keep the False that they were trained with
    if (cache := appending_cache(model)) is not None:
        options["cache"] = cache
    if not images and (chunk := prefill_chunk(model, len(prompt))) < len(prompt):
        options["prefill_chunk_size"] = chunk
    if temperature is not None:
        sampled = temperature > 1e-6  # dividing by less could overflow, and changes nothing
        options |= {"do_sample": sampled, "temperature": temperature if sampled else 1.0}
    eos = model.generation_config.eos_token_id if stop_at_eos else None
    stops = [] if eos is None else [eos] if isinstance(eos, int) else list(eos)
    options |= {"eos_token_id": stops or None, "pad_token_id": stops[0] if stops else None}

    watcher, start = _Watcher(runtime.stats, on_token), time.perf_counter()
    input_ids = torch.tensor([prompt], device=runtime.device)
    options |= {"attention_mask": torch.ones_like(input_ids), "tokenizer": model.tokenizer}
    for name, value in (images or {}).items():
        if isinstance(value, torch.Tensor) and name != "input_ids":
            dtype = model.dtype if value.is_floating_point() else None
            options[name] = value.to(runtime.device, dtype)
    output = _generate(
        model, input_ids, stopping_criteria=StoppingCriteriaList([watcher]), **options
    )
    token_ids = output[0, len(prompt) :].tolist()
    cut = token_ids[-1] not in stops and len(token_ids) == limits[limit]
    (first_time, first_stats), (last_time, last_stats) = watcher.first, watcher.last
    return Answer(
        token_ids=token_ids,
        finish_reason="length" if cut else "stop",
        limit=limit if cut else None,
        prefill_seconds=first_time - start,
        decode_seconds=last_time - first_time,
        after_prefill=first_stats,
        after_decode=last_stats,
    )


@torch.inference_mode()
def _generate(model: PreTrainedModel, input_ids: torch.Tensor, **options: Any) -> Any:
    try:
        with runtime_of(model).explaining_out_of_memory():
            return model.generate(input_ids, **options)  # type: ignore[operator]
    except ValueError as error:
        raise NoriaError(
            f"transformers cannot generate with this model's settings: {first_line(error)}. "
            "Check its generation_config.json."
        ) from error
    except RuntimeError as error:
        if "probability tensor" not in str(error):
            raise
        raise NoriaError(
            "The model's logits are not finite. Its weights may be damaged, or it may overflow in "
            "this dtype: try --dtype float32."
        ) from error


def check_prompt(model: PreTrainedModel, prompt: list[int]) -> None:
    if not prompt:
        raise NoriaError("The prompt has no tokens. Give some text.")
    if (limit := context_limit(model)) and len(prompt) > limit:
        raise too_long(len(prompt), limit)


def prefill_chunk(model: PreTrainedModel, tokens: int) -> int:
    """The tokens to take in each pass over a prompt: all of them, if the budget allows."""
    runtime = runtime_of(model)
    all_logits = not model._supports_logits_to_keep()  # type: ignore[operator]

    def needs(chunk: int) -> int:
        return runtime.needs(PassShape(1, chunk, tokens, chunk if all_logits else 1))

    # Below this, a prompt would take so many passes that a refusal is kinder.
    least = min(tokens, SHORT_PROMPT) if has_standard_cache(model) else tokens
    for passes in range(1, tokens // least + 2):
        chunk = max(least, -(-tokens // passes))
        if runtime.budget.fits(needs(chunk)):
            return chunk
    raise runtime.budget.refusal(min(needs(least), needs(tokens)), f"a prompt of {tokens} tokens")


class _Watcher(StoppingCriteria):
    """Sees each new token. It never stops the answer."""

    def __init__(self, stats: Callable[[], Stats], on_token: Callable[[int], None]) -> None:
        self._stats, self._on_token = stats, on_token
        self.first = self.last = time.perf_counter(), stats()
        self._started = False

    def __call__(self, input_ids: torch.LongTensor, scores: Any, **kwargs: Any) -> Any:
        token = int(input_ids[0, -1])  # first, since this waits for a device to finish
        self.last = time.perf_counter(), self._stats()
        if not self._started:
            self.first, self._started = self.last, True
        self._on_token(token)
        return input_ids.new_zeros(1, dtype=torch.bool)
