"""Raises KeyboardInterrupt at a chosen line of this package or of the Neo4j driver."""

import linecache
import os
import sys

import neo4j

import gmv_graphdb as gmv

TRACED_DIRECTORIES = tuple(os.path.dirname(module.__file__) + os.sep for module in (gmv, neo4j))


def run_with_interrupt(function, interrupt_at=None):
    """Call `function`, interrupting it before line event `interrupt_at`. Return the number of line events."""
    event_count = 0

    def trace_event(frame, event, _argument):
        nonlocal event_count
        code = frame.f_code
        # Python discards an exception in a finaliser.
        if not code.co_filename.startswith(TRACED_DIRECTORIES) or code.co_name == "__del__":
            return None
        # A trace function can raise between a `with` body and its `__exit__`, where a signal cannot.
        source = linecache.getline(code.co_filename, frame.f_lineno).lstrip()
        if event == "line" and not source.startswith("with "):
            event_count += 1
            if event_count == interrupt_at:
                raise KeyboardInterrupt
        return trace_event

    previous_trace, was_interrupted = sys.gettrace(), False
    sys.settrace(trace_event)
    try:
        function()
    except KeyboardInterrupt:
        was_interrupted = True
    finally:
        sys.settrace(previous_trace)
    assert was_interrupted == (interrupt_at is not None and interrupt_at <= event_count)
    return event_count
