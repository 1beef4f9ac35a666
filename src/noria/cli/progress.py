"""Shows on stderr that a slow pass or a long job is moving, and how long it has left."""

import abc
import contextlib
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from noria.modeling.runtime import Runtime

_TICK_SECONDS = 0.25
_PATIENCE_SECONDS = 2.0  # shorter waits get no message
_LOG_SECONDS = 10.0  # the longest pause between lines, when stderr is no terminal


class _Status(abc.ABC):
    """Drawn after the cursor on a terminal, where other text may be coming; else plain lines."""

    def __init__(self) -> None:
        self._terminal, self._drawn = sys.stderr.isatty(), False
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="noria-progress", daemon=True)
        self._next_line, self._pause = 0.0, _PATIENCE_SECONDS

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()
        self._erase()

    @abc.abstractmethod
    def _text(self, now: float) -> str:
        """Empty while there is nothing to show."""

    def _watch(self) -> None:
        while not self._stopped.wait(_TICK_SECONDS):
            self._draw()

    def _draw(self, is_news: bool = False) -> None:
        with self._lock:
            if is_news:
                self._next_line, self._pause = 0.0, _PATIENCE_SECONDS
            if not (text := self._text(now := time.perf_counter())):
                self._erase()
            elif self._terminal:
                # Save the cursor, stop wrapping (which could scroll), write dimly, and go back.
                _emit(f"\x1b7\x1b[?7l\x1b[K\x1b[2m [{text}]\x1b[0m\x1b[?7h\x1b8")
                self._drawn = True
            elif now >= self._next_line:
                _emit(f"[{text}]\n")
                self._next_line, self._pause = now + self._pause, min(2 * self._pause, _LOG_SECONDS)

    def _erase(self) -> None:
        if self._drawn:
            _emit("\x1b[K")
            self._drawn = False


def _emit(text: str) -> None:
    with contextlib.suppress(OSError):  # a job must outlive whatever was reading its progress
        print(text, end="", file=sys.stderr, flush=True)


class Progress(_Status):
    """An answer's: how far the passes are that the next text waits for."""

    def __init__(self, runtime: "Runtime", label: str, tokens: int) -> None:
        super().__init__()
        self._runtime = runtime
        self.expect(label, tokens)

    def expect(self, label: str, tokens: int = 1) -> None:
        """Starts a new wait, for the passes over that many tokens."""
        self._wait = label, tokens, self._runtime.tokens_seen, time.perf_counter()

    def relabel(self, label: str) -> None:
        self._wait = label, *self._wait[1:]

    def write(self, text: str) -> None:
        """Streams text to stdout."""
        with self._lock:
            self._erase()
            print(text, end="", flush=True)

    def _text(self, now: float) -> str:
        runtime, (label, tokens, tokens_before, since) = self._runtime, self._wait
        if now - since < _PATIENCE_SECONDS:
            return ""
        done = runtime.tokens_seen - tokens_before
        done_too = runtime.pass_tokens * runtime.supply.schedule.progress
        return f"{label}: {_how_far((done + done_too) / tokens, now - since)}"


class Meter(_Status):
    """A job's progress, and that of a slow pass once there is a `runtime`."""

    def __init__(self, waiting: str = "", runtime: "Runtime | None" = None) -> None:
        """`waiting` says what is going on until the job has something to show."""
        super().__init__()
        self.runtime, self._waiting = runtime, waiting
        self._status, self._since = "", time.perf_counter()

    def show(self, status: str) -> None:
        is_first, self._status = not self._status, status
        if is_first:
            self._draw(is_news=True)

    def counter(self, label: str, unit: Callable[[int], str]) -> Callable[[float, float], None]:
        """A function to call with how much is done, and of how much."""
        started: float | None = None

        def update(done: float, total: float) -> None:
            nonlocal started
            started = started or time.perf_counter()
            status = f"{label}: {done / max(1, total):.0%} of {unit(int(total))}"
            if done and (elapsed := time.perf_counter() - started) > _PATIENCE_SECONDS / 2:
                status += f", about {duration(elapsed * (total / done - 1))} left"
            self.show(status)

        return update

    def _text(self, now: float) -> str:
        parts, runtime = [self._status], self.runtime
        if not self._status and self._waiting and now - self._since >= _PATIENCE_SECONDS:
            parts.append(f"{self._waiting}: {duration(now - self._since)} so far")
        if runtime and (since := runtime.pass_started) and now - since >= _PATIENCE_SECONDS:
            parts.append(f"this pass {_how_far(runtime.supply.schedule.progress, now - since)}")
        return "; ".join(filter(None, parts))


def _how_far(share: float, seconds: float) -> str:
    share = min(share, 0.99)
    return f"{share:.0%}, about {duration(seconds * (1 / share - 1))} left" if share else "0%"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
