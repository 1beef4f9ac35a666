"""One job: which rows of a file are left, and the journal and output that finished ones go to."""

import contextlib
import dataclasses
import itertools
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel

from noria.batch.answers import Answers, Brief, Finished
from noria.batch.journal import Journal
from noria.batch.lines import Lines
from noria.batch.settings import Input, Settings
from noria.errors import NoriaError
from noria.generation.grammar import compile_schema
from noria.records.row import Row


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
        self._limit, self._start, self._done_before, self._tokens = limit, 0.0, 0, 0
        source, output = (Path(os.path.expanduser(path)) for path in (source, output))
        self._input = Input(source, settings)
        if os.path.exists(output) and output.samefile(self._input.path):
            raise NoriaError(f"{output} is the input. Give another file for the output.")
        if settings.schema is not None:
            compile_schema(settings.schema)
        self.brief = Brief(settings, self._input.template, Lines(output, self._input, settings))
        self._journal = Journal(output, self.brief.lines.header)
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
        answers = Answers(model, self.brief)
        report(self.start(answers.identity))

        def commit(finished: list[Finished]) -> None:
            report(self.commit(finished, answers.engine.tokens_computed))

        answers.run(self.pending(), commit)
        return self.finish()

    def pending(self) -> Iterator[tuple[int, Row]]:
        rows = enumerate(itertools.islice(self._input.rows(), self._limit))
        return ((number, row) for number, row in rows if not self._journal.has(number))

    def start(self, identity: Mapping[str, str]) -> BatchReport:
        """Once the model is known."""
        self._journal.agree(**identity)
        self._journal.restore()
        self._start, self._done_before = time.perf_counter(), self._journal.done
        return self._progress()

    def commit(self, finished: list[Finished], tokens: int) -> BatchReport:
        """`tokens` are all that this run has computed. A row that comes again is dropped."""
        self._input.check_unchanged()
        self._journal.add(row for row in finished if not self._journal.has(row[0]))
        self._tokens = tokens
        return self._progress()

    def finish(self) -> BatchReport:
        self._input.check_unchanged()
        self._journal.finish()
        return self._progress()

    def _progress(self) -> BatchReport:
        journal, rows = self._journal, self._input.count
        computed, seconds = journal.done - self._done_before, time.perf_counter() - self._start
        left = rows - journal.done
        pace = seconds / computed * left if computed else None if left else 0.0
        return BatchReport(
            rows, journal.done, journal.failed, computed, self._tokens, seconds, pace
        )
