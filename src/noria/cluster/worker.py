"""One of Ray's actors: it loads the model once, and sends back the rows that each pass finishes."""

import pickle
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from noria import system
from noria.batch.answers import Answers, Brief, Finished
from noria.errors import NoriaError
from noria.loading import load_all
from noria.modeling.loader import runtime_of
from noria.modeling.options import Options


class Loading(NamedTuple):
    model: str
    adapter: str | None
    options: Options
    threads: int | None


class Update(NamedTuple):
    identity: Mapping[str, str]
    finished: Sequence[Finished]
    tokens: int  # since this worker's last update, as are the passes
    passes: int
    peak_memory: int


class Worker:
    """A task's own result would arrive only with its last row, so all goes through `updates`."""

    def __init__(self, loading: Loading, brief: Brief, updates: Any) -> None:
        self._updates, self._answers = updates, None
        self._tokens = self._passes = 0
        system.map_large_allocations()
        torch.set_num_threads(loading.threads or system.cores_for(loading.options.processes))
        try:
            with warnings.catch_warnings(record=True) as caught:
                self._model = load_all(loading.model, loading.options, None, loading.adapter)
                self._answers = Answers(self._model, brief)
        except NoriaError as error:
            self._fail(error)
        else:
            for warning in caught:
                updates.put(UserWarning(f"On a worker: {warning.message}"))
            self._send([])

    def __call__(self, block: dict[str, Any]) -> dict[str, Any]:
        try:
            if self._answers:
                self._answers.run(pickle.loads(block["rows"]), self._send)
        except NoriaError as error:
            self._fail(error)
        return {"done": True}

    def _send(self, finished: list[Finished]) -> None:
        assert self._answers
        tokens = self._answers.engine.tokens_computed
        passes = runtime_of(self._model).stats().passes
        counts = tokens - self._tokens, passes - self._passes, system.peak_memory()
        self._tokens, self._passes = tokens, passes
        self._updates.put(Update(self._answers.identity, finished, *counts))

    def _fail(self, error: NoriaError) -> None:
        import ray

        self._answers = None
        self._updates.put(NoriaError(f"On a worker at {ray.util.get_node_ip_address()}: {error}"))
