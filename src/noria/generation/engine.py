"""Requests to results, as many at once as the budget allows. Every command generates here."""

from collections import deque
from collections.abc import Generator, Iterable

from transformers import PreTrainedModel

from noria.errors import NoriaError
from noria.generation.packing import Packing
from noria.generation.request import Request, Result
from noria.generation.sampling import Samplers
from noria.generation.waves import Waves
from noria.modeling.history import Unfit
from noria.modeling.loader import runtime_of
from noria.modeling.packed import can_pack
from noria.modeling.passes import too_long
from noria.modeling.shape import context_limit

# What to keep waiting: enough to fill any pass, and to find rows of like length.
_WAITING_ROWS, _WAITING_TOKENS = 1024, 2**16


class Engine:
    """One thread at a time may use it. Each row's result is what it would be alone."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._runtime, samplers = runtime_of(model), Samplers(model)
        self._context = context_limit(model)
        rows = getattr(model.get_input_embeddings(), "num_embeddings", 0)
        self._input_rows = max(rows, self._runtime.budget.model.vocabulary)
        self._packing, self._waves = Packing(model, samplers), Waves(model, samplers)
        self._packs = self._runtime.may_pack and can_pack(model)
        self._waiting: deque[Request] = deque()
        self._refused: list[Result] = []

    @property
    def tokens_computed(self) -> int:
        """Without padding, and with a shared prefix once."""
        return self._packing.tokens_computed + self._waves.tokens_computed

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._refused or self._packing.rows)

    def submit(self, request: Request) -> None:
        try:
            self._check(request)
            self._waiting.append(request)
        except NoriaError as error:
            self._refused.append(Result(request, error=error))

    def _check(self, request: Request) -> None:
        if not request.prompt:
            raise NoriaError("The prompt has no tokens. Give some text.")
        tokens = request.most_tokens if request.continuations else len(request.prompt)
        if self._context and tokens > self._context:
            raise too_long(tokens, self._context)
        vocabulary = self._runtime.budget.model.vocabulary
        for ids in (request.prompt, *request.continuations) if not request.images else ():
            if min(ids) < 0 or max(ids) >= (
                self._input_rows if ids is request.prompt else vocabulary
            ):
                raise NoriaError(
                    f"The text has a token that is not among the model's {vocabulary}."
                )

    def step(self) -> list[Result]:
        """One pass, or one wave. Returns the requests that it finished."""
        if self._refused or not self.is_busy:
            refused, self._refused = self._refused, []
            return refused
        if self._packing.rows or self._is_packed(self._waiting[0]):
            try:
                return self._packing.step(self._waiting)
            except Unfit:  # it shows in the first pass, before any token is chosen
                self._packs = self._runtime.may_pack = False
                self._waiting.extendleft(reversed(self._packing.clear()))
        self._packing.clear()
        return self._waves.step(self._waiting, lambda request: not self._is_packed(request))

    def _is_packed(self, request: Request) -> bool:
        return self._packs and self._packing.takes(request)

    def run(self, requests: Iterable[Request]) -> Generator[list[Result], None, None]:
        """The results of each step, in the order that they finish. Requests are taken as needed."""
        requests = iter(requests)
        try:
            while True:
                tokens = sum(
                    request.most_tokens if request.continuations else len(request.prompt)
                    for request in self._waiting
                )
                while len(self._waiting) + len(self._refused) < _WAITING_ROWS and (
                    tokens < _WAITING_TOKENS or len(self._waiting) < 2
                ):
                    if (request := next(requests, None)) is None:
                        break
                    self.submit(request)
                    tokens += request.most_tokens if request.continuations else len(request.prompt)
                if not self.is_busy:
                    return
                yield self.step()
        finally:
            self._packing.clear()
