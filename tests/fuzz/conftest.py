"""Runs each fuzzer on a few fixed examples, or on random ones for NORIA_FUZZ_SECONDS in all."""

import faulthandler
import os
import sys
import time
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings

_STUCK_SECONDS = 300


@pytest.fixture
def fuzz(request):
    """`check` gets each example and returns whether it was read, as the `sound` one must be."""
    fuzzers = sum("fuzz" in item.fixturenames for item in request.session.items)
    seconds = float(os.environ.get("NORIA_FUZZ_SECONDS") or 0) / fuzzers

    def run(strategy, check, sound, examples):
        assert check(sound)
        outcomes, end = Counter(), time.monotonic() + seconds

        @settings(
            max_examples=300 if seconds else examples,
            derandomize=not seconds,
            print_blob=True,
            suppress_health_check=list(HealthCheck),
        )
        @given(strategy)
        def batch(example):
            outcomes["read" if check(example) else "refused"] += 1

        while not outcomes or time.monotonic() < end:
            # No signal would interrupt a hang in C.
            faulthandler.dump_traceback_later(_STUCK_SECONDS, exit=True, file=sys.__stderr__)
            try:
                batch()
            finally:
                faulthandler.cancel_dump_traceback_later()
        print(f"\n{request.node.name}: {outcomes['read']} read, {outcomes['refused']} refused")

    return run
