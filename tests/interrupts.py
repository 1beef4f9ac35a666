"""Ctrl-C at a chosen moment."""

import itertools
import sys


def interrupt_at(step, files, call, *arguments):
    """Interrupts a call at that step through the lines of `files`. False if it ended before."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.endswith(files):
            return None
        if event == "line" and next(lines) == step:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call(*arguments)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False
