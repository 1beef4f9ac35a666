"""Rows through the engine, into the lines of an output."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple, TypeAlias

from transformers import PreTrainedModel

from noria.adapters.apply import digest_of
from noria.batch.lines import Lines
from noria.batch.settings import Settings
from noria.batch.tasks import Task
from noria.batch.template import Template
from noria.errors import NoriaError
from noria.generation.engine import Engine
from noria.generation.request import Request, Result
from noria.modeling.loader import runtime_of
from noria.records.row import Row
from noria.sizes import MIB

_QUEUE_BYTES = 4 * MIB  # the rows that wait, and SQLite's cache

Finished: TypeAlias = tuple[int, bool, bytes]  # a row's number, whether it is an error, its line


class Brief(NamedTuple):
    """All that turns a row into its line, beside the model. It can be sent to another machine."""

    settings: Settings
    template: Template | None  # an OpenAI Batch file has none
    lines: Lines


class Answers:
    def __init__(self, model: PreTrainedModel, brief: Brief) -> None:
        runtime = runtime_of(model)
        runtime.check_usable()
        self._task, self._lines = Task(model, brief.settings, brief.template), brief.lines
        self.engine = Engine(model)
        self.identity = {
            "model": runtime.fingerprint() + digest_of(model),
            "dtype": str(model.dtype),
        }
        if runtime.budget.fits(runtime.budget.short_needs() + 2 * _QUEUE_BYTES):
            runtime.make_room_for(self._task, _QUEUE_BYTES)

    def run(
        self, rows: Iterable[tuple[int, Row]], commit: Callable[[list[Finished]], None]
    ) -> None:
        """`commit` is given what each pass has finished."""
        running, finished = dict[Request, tuple[int, Row]](), list[Finished]()

        def finish(number: int, row: Row, outcome: Result | NoriaError) -> None:
            record = self._task.record(number, row, outcome)
            finished.append((number, bool(record.get("error")), self._lines.render(record)))

        def hand_over() -> None:
            commit(finished[:])
            finished.clear()

        def requests() -> Iterator[Request]:
            for number, row in rows:
                try:
                    request = self._task.request(number, row)
                except NoriaError as error:
                    finish(number, row, error)
                    if len(finished) >= 1024:
                        hand_over()
                    continue
                running[request] = number, row
                yield request

        with closing(self.engine.run(requests())) as steps:
            for results in steps:
                for result in results:
                    finish(*running.pop(result.request), result)
                hand_over()
        if finished:
            hand_over()
