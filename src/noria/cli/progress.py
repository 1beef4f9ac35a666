"""Shows on stderr that a slow pass or a long job is moving, and how long it has left."""

import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from noria.modeling.runtime import Runtime

_PATIENCE_SECONDS = 2.0  # shorter waits get no message
_LOG_SECONDS = 10.0  # between lines, when stderr is no terminal


class Progress:
    """A status after the cursor on a terminal, where text may be streaming; else plain lines."""

    def __init__(self, runtime: "Runtime", label: str, passes: int) -> None:
        self._runtime = runtime
        self._terminal = sys.stderr.isatty()
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="noria-progress", daemon=True)
        self._drawn = False
        self._logged = -_LOG_SECONDS
        self.expect(label, passes)

    def __enter__(self) -> "Progress":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()
        self._erase()

    def expect(self, label: str, passes: int = 1) -> None:
        """Starts a new wait, of that many passes."""
        self._wait = label, passes, self._runtime.stats().passes, time.perf_counter()

    def write(self, text: str) -> None:
        """Streams text to stdout."""
        with self._lock:
            self._erase()
            print(text, end="", flush=True)

    def _watch(self) -> None:
        while not self._stopped.wait(0.5):
            label, passes, passes_before, since = self._wait
            now = time.perf_counter()
            if now - since < _PATIENCE_SECONDS:
                continue
            done = (
                self._runtime.stats().passes
                - passes_before
                + self._runtime.supply.schedule.progress
            )
            share = min(done / passes, 0.99)
            left = f", about {_duration((now - since) * (1 / share - 1))} left" if share else ""
            with self._lock:
                if self._terminal:
                    self._draw(f" [{label}: {share:.0%}{left}]")
                elif now - self._logged >= _LOG_SECONDS:
                    self._logged = now if share else now - _LOG_SECONDS + _PATIENCE_SECONDS
                    print(f"[{label}: {share:.0%}{left}]", file=sys.stderr, flush=True)

    def _draw(self, status: str) -> None:
        # Save the cursor, stop wrapping (which could scroll), write dimly, and go back.
        print(
            f"\x1b7\x1b[?7l\x1b[K\x1b[2m{status}\x1b[0m\x1b[?7h\x1b8",
            end="",
            file=sys.stderr,
            flush=True,
        )
        self._drawn = True

    def _erase(self) -> None:
        if self._drawn:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
            self._drawn = False


class Meter:
    """A job's progress: one line that is redrawn on a terminal, or a line now and then."""

    def __init__(self, label: str, unit: Callable[[int], str]) -> None:
        self._label, self._unit = label, unit
        self._terminal, self._drawn = sys.stderr.isatty(), False
        self._started: float | None = None
        self._next = 0.0

    def __enter__(self) -> "Meter":
        return self

    def __exit__(self, *_: object) -> None:
        if self._drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def update(self, done: float, total: float) -> None:
        now = time.perf_counter()
        self._started = self._started or now
        if now < self._next:
            return
        elapsed = now - self._started
        self._next = now + (
            0.25 if self._terminal else _LOG_SECONDS if elapsed else _PATIENCE_SECONDS
        )
        status = f"{self._label}: {done / max(1, total):.0%} of {self._unit(int(total))}"
        if done and elapsed > 1:
            status += f", about {_duration(elapsed * (total / done - 1))} left"
        self._drawn = self._terminal
        text = f"\r\x1b[K{status}" if self._terminal else f"[{status}]\n"
        print(text, end="", file=sys.stderr, flush=True)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
