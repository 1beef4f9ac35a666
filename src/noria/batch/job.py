"""One job: a file of rows through the engine, into a journal and an output."""

import contextlib
import dataclasses
import itertools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel

from noria.adapters.apply import digest_of
from noria.batch.journal import Journal
from noria.batch.lines import Lines
from noria.batch.settings import Input, Settings
from noria.batch.tasks import Task
from noria.errors import NoriaError
from noria.generation.engine import Engine
from noria.generation.grammar import compile_schema
from noria.generation.request import Request, Result
from noria.modeling.loader import runtime_of
from noria.records.row import Row
from noria.sizes import MIB

_QUEUE_BYTES = 4 * MIB  # the rows that wait, and SQLite's cache


@dataclass(frozen=True)
class BatchReport:
    rows: int  # in the input
    done: int  # in the output, with those of earlier runs
    errors: int  # among those
    computed: int  # rows that this run finished
    tokens: int  # that it computed
    seconds: float
    seconds_left: float | None  # for the other rows, at this run's pace, once it has one


class Job:
    """Checks all that it can, and takes the output's lock, before there is a model."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        output: str | os.PathLike[str],
        settings: Settings,
        limit: int | None,
    ) -> None:
        if limit is not None and (type(limit) is not int or limit < 1):
            raise NoriaError(f"limit cannot be {limit!r}. Give a positive number of rows.")
        self._settings, self._limit = settings, limit
        self._input, output = Input(Path(source).expanduser(), settings), Path(output).expanduser()
        if output.exists() and output.samefile(self._input.path):
            raise NoriaError(f"{output} is the input. Give another file for the output.")
        if settings.schema is not None:
            compile_schema(settings.schema)
        self._lines = Lines(output, self._input, settings)
        self._journal = Journal(output, self._lines.header)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            named = dataclasses.asdict(settings) | {"temperature": float(settings.temperature)}
            named["set_of_choices"], named["system_prompt"] = (
                named.pop("choices"),
                named.pop("system"),
            )
            self._journal.agree(input=self._input.digest, **named)
            on_failure.pop_all()

    def close(self) -> None:
        self._journal.close()

    def run(
        self, model: PreTrainedModel, report: Callable[[BatchReport], None] = lambda _: None
    ) -> BatchReport:
        journal, runtime = self._journal, runtime_of(model)
        runtime.check_usable()
        task, engine = Task(model, self._settings, self._input), Engine(model)
        journal.agree(model=runtime.fingerprint() + digest_of(model), dtype=str(model.dtype))
        journal.restore()
        if runtime.budget.fits(runtime.budget.short_needs() + 2 * _QUEUE_BYTES):
            runtime.make_room_for(task, _QUEUE_BYTES)
        start, before, rows = time.perf_counter(), journal.done, dict[Request, tuple[int, Row]]()
        finished: list[tuple[int, bool, bytes]] = []

        def finish(number: int, row: Row, outcome: Result | NoriaError) -> None:
            record = task.record(number, row, outcome)
            finished.append((number, bool(record.get("error")), self._lines.render(record)))

        def commit() -> None:
            self._input.check_unchanged()
            journal.add(finished)
            finished.clear()

        def requests() -> Iterator[Request]:
            for number, row in enumerate(itertools.islice(self._input.rows(), self._limit)):
                if journal.has(number):
                    continue
                try:
                    request = task.request(number, row)
                except NoriaError as error:
                    finish(number, row, error)
                    if len(finished) >= 1024:
                        commit()
                    continue
                rows[request] = number, row
                yield request

        def progress() -> BatchReport:
            computed, seconds = journal.done - before, time.perf_counter() - start
            left = self._input.count - journal.done
            pace = seconds / computed * left if computed else None if left else 0.0
            return BatchReport(
                self._input.count,
                journal.done,
                journal.failed,
                computed,
                engine.tokens_computed,
                seconds,
                pace,
            )

        report(progress())
        with contextlib.closing(engine.run(requests())) as steps:
            for results in steps:
                for result in results:
                    finish(*rows.pop(result.request), result)
                commit()
                report(progress())
        commit()
        journal.finish()
        return progress()
