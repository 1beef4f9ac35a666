"""Rows of like length, run to their end together through the model's own cache.

This is for what cannot be packed: recurrent layers, images, a checkpoint's own code, and a context
that has to be spilled.
"""

import inspect
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from noria.errors import BudgetError
from noria.generation.request import Request, Result, branches, not_finite
from noria.generation.sampling import Sampler, Samplers
from noria.modeling.cache import has_standard_cache
from noria.modeling.loader import runtime_of
from noria.modeling.passes import in_parts
from noria.planning.context import largest, ring_room
from noria.planning.footprint import PassShape

_MOST_PADDING = 0.2
_MOST_SCORED_TOKENS = 8192  # in a pass
# The types whose rows change with padding or with each other. The sweep in benchmarks/ finds them.
UNPADDED: frozenset[str] = frozenset()
ALONE: frozenset[str] = frozenset()
# The sampler applies the model's settings, so `generate` must not.
_NEUTRAL = {
    "do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False,
    "repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": None,
    "max_length": None, "eos_token_id": None, "stop_strings": None, "cache_implementation": None,
    "sequence_bias": None, "guidance_scale": None, "exponential_decay_length_penalty": None,
    "prompt_lookup_num_tokens": None, "max_time": None,
}  # fmt: skip


class Waves:
    def __init__(self, model: PreTrainedModel, samplers: Samplers) -> None:
        self.tokens_computed = 0
        self._model, self._samplers, self._runtime = model, samplers, runtime_of(model)
        kind = model.config.get_text_config().model_type
        self._is_alone = kind in ALONE
        takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
        self._pads = (
            takes_mask
            and has_standard_cache(model)
            and not model.is_remote_code()
            and kind not in UNPADDED
        )

    def step(self, waiting: deque[Request], is_for_here: Callable[[Request], bool]) -> list[Result]:
        """Runs the first request, and with it those that are most like it."""
        wave = self._choose(waiting[0], [r for r in waiting if is_for_here(r)])
        rest = [request for request in waiting if request not in wave]
        waiting.clear()
        waiting.extend(rest)
        return self._run(list(wave))

    def _run(self, wave: list[Request]) -> list[Result]:
        try:
            with torch.inference_mode(), self._runtime.explaining_out_of_memory():
                return self._score(wave) if wave[0].continuations else self._generate(wave)
        except BudgetError as error:
            if len(wave) == 1:
                return [Result(wave[0], error=error.with_traceback(None))]
        return [*self._run(wave[: len(wave) // 2]), *self._run(wave[len(wave) // 2 :])]

    def _choose(self, first: Request, others: list[Request]) -> dict[Request, None]:
        def is_plain(request: Request) -> bool:
            return not request.images and request.most_tokens <= self._runtime.rotary_limit

        def distance(request: Request) -> float:
            lengths = sorted(len(each.prompt) for each in (request, first))
            return 1 - lengths[0] / lengths[1]

        # Padding on the right, as for scoring, is seen by no token.
        allowed = _MOST_PADDING if self._pads or first.continuations else 0
        near = [
            request for request in others
            if request is not first and is_plain(request) and distance(request) <= allowed
            and bool(request.continuations) == bool(first.continuations)
        ]  # fmt: skip
        near = (
            [first, *sorted(near, key=distance)]
            if is_plain(first) and not self._is_alone
            else [first]
        )
        return dict.fromkeys(
            near[: 1 + largest(1, len(near) - 1, lambda n: self._fits(near[: n + 1]))]
        )

    def _fits(self, wave: list[Request]) -> bool:
        tokens, context = max(len(r.prompt) for r in wave), max(r.most_tokens for r in wave)
        context, rows, logits = min(context, self._samplers.context), len(wave), 1
        if wave[0].continuations:
            rows, tokens = sum(len(branches(r.continuations)) for r in wave), context
            logits = context + 1 - min(len(r.prompt) for r in wave)
            if rows * tokens > _MOST_SCORED_TOKENS:
                return False
        elif has_standard_cache(self._model):
            tokens = min(tokens, max(32, 1024 // rows))  # a prompt can be taken in parts
        logits = logits if self._model._supports_logits_to_keep() else tokens  # type: ignore[operator]
        shape = PassShape(rows, tokens, context, logits, not wave[0].continuations, masked=True)
        budget, needs = self._runtime.budget, self._runtime.needs(shape)
        return budget.fits(needs + ring_room(budget, budget.spare(budget.short_needs())))

    def _generate(self, wave: list[Request]) -> list[Result]:
        model, device = self._model, self._runtime.device
        samplers, length = [self._samplers.start(r) for r in wave], max(len(r.prompt) for r in wave)
        # Any token will do under the mask, and a row's own is never an image's or out of range.
        ids = [r.prompt[:1] * (length - len(r.prompt)) + r.prompt for r in wave]
        mask = [[0] * (length - len(r.prompt)) + [1] * len(r.prompt) for r in wave]
        options: dict[str, Any] = {"attention_mask": torch.tensor(mask, device=device), **_NEUTRAL}
        if hasattr(model.config.get_text_config(), "use_cache"):
            options["use_cache"] = (
                True  # checkpoints often keep the False that they were trained with
            )
        for name, value in (wave[0].images or {}).items():
            if isinstance(value, torch.Tensor) and name != "input_ids":
                options[name] = value.to(device, model.dtype if value.is_floating_point() else None)

        def choose(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            forced = torch.full_like(scores, -torch.inf)
            for row, sampler in enumerate(samplers):
                if not sampler.is_done:
                    self.tokens_computed += (
                        1 if sampler.result.token_ids else len(sampler.request.prompt)
                    )
                forced[row, ids[row][-1] if sampler.is_done else sampler.take(scores[row])] = 0
            return forced

        def are_done(so_far: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            is_over = all(sampler.is_done for sampler in samplers)
            return so_far.new_full((len(so_far),), is_over, dtype=torch.bool)

        try:
            model.generate(  # type: ignore[operator]
                torch.tensor(ids, device=device),
                max_new_tokens=max(sampler.most_tokens for sampler in samplers),
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([are_done]),
                **options,
            )
        except BudgetError:
            if len(wave) > 1 or not samplers[0].result.token_ids:
                raise
            self._cut_for_memory(samplers[0])
        return [sampler.result for sampler in samplers]

    def _cut_for_memory(self, sampler: Sampler) -> None:
        stage = self._runtime.stage
        sampler.cut("device_memory" if stage and not stage.device.card.unified else "memory")

    def _score(self, wave: list[Request]) -> list[Result]:
        results = [Result(r, log_probabilities=[0.0] * len(r.continuations)) for r in wave]
        lines = [
            (result, result.request.prompt + list(fed), numbers)
            for result in results
            for fed, numbers in branches(result.request.continuations).items()
        ]
        together = len(lines) if len(wave) > 1 or self._fits(wave) else 1
        for start in range(0, len(lines), 1 if self._is_alone else together):
            self._score_lines(lines[start : start + (1 if self._is_alone else together)])
        for result in results:
            result.error = not_finite() if any(map(math.isnan, result.log_probabilities)) else None
        return results

    def _score_lines(self, lines: Sequence[tuple[Result, list[int], list[int]]]) -> None:
        length = max(len(tokens) for _, tokens, _ in lines)
        ids = [tokens + tokens[-1:] * (length - len(tokens)) for _, tokens, _ in lines]
        place = min(len(result.request.prompt) for result, _, _ in lines) - 1
        self.tokens_computed += sum(len(tokens) for _, tokens, _ in lines)
        for logits in in_parts(
            self._model, torch.tensor(ids, device=self._runtime.device), length - place
        ):
            for (result, _, numbers), row in zip(lines, logits, strict=True):
                for index, each in enumerate(row, place + 1 - len(result.request.prompt)):
                    scored = [
                        n for n in numbers if 0 <= index < len(result.request.continuations[n])
                    ]
                    found = torch.log_softmax(each.float(), 0) if scored else each
                    for number in scored:
                        token = result.request.continuations[number][index]
                        result.log_probabilities[number] += found[token].item()
            place += logits.shape[1]
