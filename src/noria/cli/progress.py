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

    def __init__(self, runtime: "Runtime", label: str, tokens: int) -> None:
        self._runtime = runtime
        self._terminal = sys.stderr.isatty()
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="noria-progress", daemon=True)
        self._drawn = False
        self._logged = -_LOG_SECONDS
        self.expect(label, tokens)

    def __enter__(self) -> "Progress":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()
        self._erase()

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

    def _watch(self) -> None:
        while not self._stopped.wait(0.5):
            label, tokens, tokens_before, since = self._wait
            now = time.perf_counter()
            if now - since < _PATIENCE_SECONDS:
                continue
            runtime = self._runtime
            done = runtime.tokens_seen - tokens_before
            share = min(
                (done + runtime.pass_tokens * runtime.supply.schedule.progress) / tokens, 0.99
            )
            left = f", about {duration((now - since) * (1 / share - 1))} left" if share else ""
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

    def __init__(self, runtime: "Runtime | None" = None) -> None:
        """With a runtime, it also shows how far a slow pass has got."""
        self.runtime, self._terminal = runtime, sys.stderr.isatty()
        self._status, self._stopped = "", threading.Event()
        self._thread = threading.Thread(target=self._watch, name="noria-progress", daemon=True)

    def __enter__(self) -> "Meter":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()
        if self._terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def show(self, status: str) -> None:
        is_first, self._status = not self._status, status
        if is_first:
            self._draw()

    def counter(self, label: str, unit: Callable[[int], str]) -> Callable[[float, float], None]:
        """A function to call with how much is done, and of how much."""
        started: list[float] = []

        def update(done: float, total: float) -> None:
            started.extend([time.perf_counter()] * (not started))
            status = f"{label}: {done / max(1, total):.0%} of {unit(int(total))}"
            if done and (elapsed := time.perf_counter() - started[0]) > 1:
                status += f", about {duration(elapsed * (total / done - 1))} left"
            self.show(status)

        return update

    def _watch(self) -> None:
        wait = _PATIENCE_SECONDS
        while not self._stopped.wait(0.25 if self._terminal else wait):
            wait = _LOG_SECONDS
            if self._status:
                self._draw()

    def _draw(self) -> None:
        status, runtime = self._status, self.runtime
        if (
            runtime
            and (since := runtime.pass_started)
            and time.perf_counter() - since > _PATIENCE_SECONDS
        ):
            status += f"; this pass {runtime.supply.schedule.progress:.0%}"
        text = f"\r\x1b[?7l\x1b[K{status}\x1b[?7h" if self._terminal else f"[{status}]\n"
        print(text, end="", file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
