"""Continuous batching: a pass takes a token of every answer, and what fits of new prompts."""

import math
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from transformers import PreTrainedModel

from noria.generation.prefixes import Prefixes
from noria.generation.request import Request, Result, branches, not_finite
from noria.generation.sampling import Sampler, Samplers
from noria.modeling.loader import runtime_of
from noria.modeling.packed import Segment, Span, run_packed
from noria.planning.budget import SHORT_PROMPT
from noria.planning.context import blocking, largest, ring_room, token_bytes
from noria.planning.footprint import KV_STEP, PassShape
from noria.sizes import round_up

# Larger passes are no faster once they hide the disk, and finish their rows later.
_FIRST_PASS_TOKENS, _MOST_PASS_TOKENS = 1024, 2**16
_AMPLE_TOKENS = 256  # the room for prompts that rows may not take for their KV caches


@dataclass(eq=False)
class _Row:
    request: Request
    segments: list[Segment]  # the rest of its prompt, then any branches of its continuations
    sampler: Sampler | None = None
    # For a segment and a place in it, each continuation that is scored there, with its token.
    targets: dict[Segment, dict[int, list[tuple[int, int]]]] = field(default_factory=dict)
    scores: list[float] = field(default_factory=list)

    def chain(self) -> list[Segment]:
        """All that it needs, parents first."""
        shared = [segment for segment, _ in self.segments[0].lineage(0)][:0:-1]
        return [*shared, *self.segments]

    def wanted(self, segment: Segment, count: int) -> list[int]:
        """The places whose logits it needs, among a segment's next tokens."""
        start, stop = segment.computed, segment.computed + count
        if self.sampler:
            return [stop - 1] if segment is self.segments[0] and stop == len(segment.tokens) else []
        return [place for place in self.targets.get(segment, ()) if start <= place < stop]


@dataclass
class _Pass:
    spans: list[tuple[_Row, Span]] = field(default_factory=list)
    planned: Counter[Segment] = field(default_factory=Counter)
    tokens: int = 0
    logits: int = 0

    def add(self, row: _Row, segment: Segment, count: int) -> None:
        self.spans.append((row, Span(segment, count)))
        self.planned[segment] = count
        self.tokens += count
        self.logits += len(row.wanted(segment, count))

    def left(self, segment: Segment) -> int:
        return len(segment.tokens) - segment.computed - self.planned[segment]


class Packing:
    """A row is admitted only with room for its longest answer, so none is ever put back.

    What rows have not yet used of that room holds weights.
    """

    def __init__(self, model: PreTrainedModel, samplers: Samplers) -> None:
        self.rows: list[_Row] = []
        self.tokens_computed = 0
        self._model, self._samplers, self._runtime = model, samplers, runtime_of(model)
        budget = self._runtime.budget
        self._blocking, self._token_bytes = blocking(budget, 1), token_bytes(budget.model)
        self._prefixes, self._reserved = Prefixes(), dict[Segment, int]()
        self._reserved_tokens = 0
        self._ring = ring_room(budget, budget.spare(budget.short_needs()))
        self._pass_tokens = int(_FIRST_PASS_TOKENS / max(budget.model.routed_share or 1, 1 / 8))

    def _shape(self, tokens: int, logits: int, kv_tokens: int) -> PassShape:
        kv, attention = kv_tokens * self._token_bytes, self._blocking.nbytes
        if (
            self._runtime.budget.model.expanded_width == 0
        ):  # a sequence's own, as it grows or is widened
            attention += 3 * tokens * token_bytes(self._runtime.budget.model, 1, 1)
        attention += kv // self._runtime.budget.model.layers // max(1, len(self.rows))
        return PassShape(1, tokens, tokens, logits, kv=kv, attention=attention)

    def _fits(self, tokens: int, logits: int, kv_tokens: int) -> bool:
        needs = self._runtime.needs(self._shape(tokens, logits, kv_tokens), self)
        return self._runtime.budget.fits(needs + self._ring)

    def takes(self, request: Request) -> bool:
        """Whether it would run here alone, in parts that are not too small."""
        longest = min(request.most_tokens, self._samplers.context)
        kv_tokens = longest + sum(map(len, request.continuations)) * (
            len(request.continuations) > 1
        )
        kv_tokens += KV_STEP * (2 + len(request.continuations))
        tokens = min(longest if request.continuations else len(request.prompt), _AMPLE_TOKENS)
        logits = min(SHORT_PROMPT, max(1, sum(map(len, request.continuations))))
        return (
            not request.images
            and longest <= self._runtime.rotary_limit
            and self._fits(tokens, logits, kv_tokens)
        )

    def step(self, waiting: deque[Request]) -> list[Result]:
        """One pass. It takes what it can from the front of `waiting`."""
        plan, results = _Pass(), list[Result]()
        for row in sorted(
            self.rows, key=lambda row: not (row.sampler and row.sampler.result.token_ids)
        ):
            self._schedule(row, plan)
        is_full = any(
            plan.left(row.segments[-1]) or plan.left(row.segments[0]) for row in self.rows
        )
        while waiting and not is_full and plan.tokens < self._pass_tokens:
            following = waiting[1].prompt if len(waiting) > 1 else []
            if not (new := self._admit(waiting[0], following, plan)):
                break
            waiting.popleft()
            is_full = not self._schedule(new, plan)
        if plan.spans:
            results += self._run(plan)
        return results

    def _admit(self, request: Request, following: list[int], plan: _Pass) -> _Row | None:
        if not self.takes(request):
            return None
        row = self._lay_out(request, *self._prefixes.match(request.prompt, following))
        new = {s: len(s.tokens) for s in row.chain() if s not in self._reserved}
        shared = sum(round_up(n, KV_STEP) for s, n in new.items() if s not in row.segments)
        tokens = plan.tokens + sum(plan.left(segment) for segment in row.chain())
        logits = plan.logits + sum(len(row.wanted(s, len(s.tokens))) for s in row.segments)
        is_brief = not row.sampler or row.sampler.most_tokens == 1
        if is_brief and self._fits(tokens, logits, self._reserved_tokens + shared):
            for segment in row.segments:  # it ends within this pass, so it needs no cache
                segment.is_kept = False
                del new[segment]
        elif is_brief and plan.spans:
            return None
        else:
            new[row.segments[0]] += row.sampler.most_tokens - 1 if row.sampler else 0
            kv_tokens = self._reserved_tokens + sum(round_up(n, KV_STEP) for n in new.values())
            rows = len(self.rows) + 1
            if not self._fits(max(rows, min(tokens, _AMPLE_TOKENS)), rows, kv_tokens):
                if self._forget(keep=0):
                    return self._admit(request, following, plan)
                if self.rows:
                    return None
        self._reserved |= {segment: round_up(count, KV_STEP) for segment, count in new.items()}
        self._reserved_tokens += sum(self._reserved[segment] for segment in new)
        self._prefixes.use(row.segments[0].parent, request.prompt)
        self.rows.append(row)
        return row

    def _lay_out(self, request: Request, parent: Segment | None, start: int) -> _Row:
        own = Segment(parent, start, request.prompt[start:])
        if not request.continuations:
            return _Row(request, [own], self._samplers.start(request))
        row, last = (
            _Row(request, [own], scores=[0.0] * len(request.continuations)),
            len(own.tokens) - 1,
        )
        runs = branches(request.continuations)
        for fed, numbers in runs.items():
            branch, offset = own, last + 1
            if len(runs) == 1:
                own.tokens += fed
            else:
                branch, offset = Segment(own, own.end, list(fed)), 0
                row.segments.append(branch)
            for number in numbers:
                for index, token in enumerate(request.continuations[number]):
                    segment, place = (branch, offset + index - 1) if index else (own, last)
                    row.targets.setdefault(segment, {}).setdefault(place, []).append(
                        (number, token)
                    )
        return row

    def _schedule(self, row: _Row, plan: _Pass) -> bool:
        """Adds as many of a row's tokens as fit. Returns whether that is all of them."""
        is_brief = not row.segments[0].is_kept
        for segment in row.chain():
            if not (left := plan.left(segment)):
                continue
            if plan.planned[segment]:  # a shared one, for which this pass had too little room
                return False

            def fits(count: int, segment: Segment = segment) -> bool:
                logits = plan.logits + len(row.wanted(segment, count))
                return self._fits(plan.tokens + count, logits, self._reserved_tokens)

            # Admission has made sure of a brief row, and of a token for every answer.
            count = (
                left
                if is_brief or (left == 1 and row.sampler and segment.computed) or fits(left)
                else largest(1, left, fits)
            )
            if count < min(left, SHORT_PROMPT) and plan.spans:
                return False
            plan.add(row, segment, max(1, count))
            if count < left:
                return False
        return True

    def _run(self, plan: _Pass) -> Iterator[Result]:
        wanted, users, offset = [], [], 0
        for row, (segment, count) in plan.spans:
            for place in row.wanted(segment, count):
                wanted.append(offset + place - segment.computed)
                users.append((row, segment, place))
            offset += count
        held = (s for s in self._reserved if s.computed or plan.planned[s])
        kv_tokens = sum(round_up(len(segment.tokens), KV_STEP) for segment in held)
        shape, before = self._shape(plan.tokens, len(wanted), kv_tokens), self._runtime.stats()
        start, spans = time.perf_counter(), [span for _, span in plan.spans]
        logits = run_packed(self._model, spans, wanted, shape, self._blocking, self)
        self._runtime.hold(self, kv_tokens * self._token_bytes)
        waited = self._runtime.stats().stall_seconds - before.stall_seconds
        if (
            plan.tokens >= self._pass_tokens
            and waited > 0.05 * (time.perf_counter() - start)
            and before.passes
        ):
            self._pass_tokens = min(2 * self._pass_tokens, _MOST_PASS_TOKENS)

        self.tokens_computed += plan.tokens
        for segment, count in spans:
            segment.computed += count
        for (row, segment, place), each in zip(users, logits, strict=True):
            if row.sampler:
                segment.tokens.append(row.sampler.take(each))
            else:
                numbers, tokens = zip(*row.targets[segment][place], strict=True)
                found = torch.log_softmax(each.float(), 0)[list(tokens)].tolist()
                for number, score in zip(numbers, found, strict=True):
                    row.scores[number] += score
        yield from self._retire()

    def _retire(self) -> Iterator[Result]:
        rows, self.rows = self.rows, []
        for row in rows:
            if row.sampler and row.sampler.is_done:
                yield row.sampler.result
            elif not row.sampler and all(s.computed == len(s.tokens) for s in row.segments):
                error = not_finite() if any(map(math.isnan, row.scores)) else None
                yield Result(row.request, log_probabilities=row.scores, error=error)
            else:
                self.rows.append(row)
        self._forget()

    def _forget(self, **how: int) -> bool:
        """Frees the caches that no row needs, but for a few recent prefixes."""
        in_use = {segment for row in self.rows for segment in row.chain()}
        dropped = self._prefixes.drop_idle(in_use, **how)
        in_use.update(self._prefixes)
        self._reserved = {s: tokens for s, tokens in self._reserved.items() if s in in_use}
        self._reserved_tokens = sum(self._reserved.values())
        return dropped

    def clear(self) -> list[Request]:
        """Frees everything, and returns the requests that were under way."""
        requests, self.rows = [row.request for row in self.rows], []
        self._forget(keep=0)
        self._runtime.hold(self, 0)
        return requests
