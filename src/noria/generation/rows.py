"""A request as packed passes see it, and the plan of one such pass."""

from collections import Counter
from dataclasses import dataclass, field

import torch

from noria.generation.request import Request, branches
from noria.generation.sampling import Sampler
from noria.generation.speculation import Guess
from noria.modeling.packed import Segment, Span


@dataclass(eq=False)
class Row:
    request: Request
    segments: list[Segment]  # the rest of its prompt, then any branches of its continuations
    sampler: Sampler | None = None
    # For a segment and a place in it, each continuation that is scored there, with its token.
    targets: dict[Segment, dict[int, list[tuple[int, int]]]] = field(default_factory=dict)
    scores: list[float] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)  # which end its segment, during a pass
    is_decoding: bool = False

    def chain(self) -> list[Segment]:
        """All that it needs, parents first."""
        shared = [segment for segment, _ in self.segments[0].lineage(0)][:0:-1]
        return [*shared, *self.segments]

    def wanted(self, segment: Segment, count: int) -> list[int]:
        """The places whose logits it needs, among a segment's next tokens."""
        start, stop = segment.computed, segment.computed + count
        if not self.sampler:
            return [place for place in self.targets.get(segment, ()) if start <= place < stop]
        if segment is not self.segments[0] or stop < len(segment.tokens):
            return []
        return list(range(stop - 1 - len(self.guesses), stop))

    def score(self, segment: Segment, places: list[int], logits: torch.Tensor) -> None:
        for place, each in zip(places, logits, strict=True):
            numbers, tokens = zip(*self.targets[segment][place], strict=True)
            found = torch.log_softmax(each.float(), 0)[list(tokens)].tolist()
            for number, score in zip(numbers, found, strict=True):
                self.scores[number] += score

    def sample(self, logits: torch.Tensor) -> tuple[int, bool]:
        """A token, and another after each guess that comes true. The others leave its cache.

        Returns how many came true, and whether one failed.
        """
        assert self.sampler
        own, guesses, self.guesses = self.segments[0], self.guesses, []
        held = taken = 0
        self.is_decoding = True
        for each in logits:
            token, taken = self.sampler.take(each), taken + 1
            held += held < len(guesses) and token == guesses[held].token
            if held < taken or self.sampler.is_done:
                break
        own.computed -= len(logits) - taken
        own.tokens[own.computed :] = [token]
        return held, held < min(taken, len(guesses))


def scoring_row(request: Request, own: Segment) -> Row:
    row, last = Row(request, [own], scores=[0.0] * len(request.continuations)), len(own.tokens) - 1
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
                row.targets.setdefault(segment, {}).setdefault(place, []).append((number, token))
    return row


@dataclass
class PassPlan:
    rows: dict[Segment, Row] = field(default_factory=dict)  # in the pass's order
    planned: Counter[Segment] = field(default_factory=Counter)
    tokens: int = 0
    logits: int = 0
    spare: int = 0  # guesses that it has room for, and has not taken

    def add(self, row: Row, segment: Segment, count: int) -> None:
        self.rows[segment], self.planned[segment] = row, count
        self.tokens += count
        self.logits += len(row.wanted(segment, count))

    def add_guesses(self, row: Row, guesses: list[Guess]) -> None:
        row.guesses = guesses
        row.segments[0].tokens += [guess.token for guess in guesses]
        self.planned[row.segments[0]] += len(guesses)
        self.tokens += len(guesses)
        self.logits += len(guesses)

    def left(self, segment: Segment) -> int:
        return len(segment.tokens) - segment.computed - self.planned[segment]

    @property
    def spans(self) -> list[Span]:
        return [Span(segment, self.planned[segment]) for segment in self.rows]
