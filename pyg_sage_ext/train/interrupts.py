"""The signals that ask a run to end. Imports no torch."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def signals_as_ctrl_c() -> Iterator[None]:
    """A scheduler's SIGTERM or a closed terminal then saves the best model, and removes the
    temporary files too. A signal that the caller ignores, as nohup does, stays ignored."""
    fatal = _handled_by(signal.SIG_DFL)
    for number in fatal:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Turns the first Ctrl-C into an event, so that it never lands inside a step or a write. The
    same goes for any other signal that the program treats as Ctrl-C."""
    stop, deferred = threading.Event(), _handled_by(signal.default_int_handler)

    def defer(number: int, _: object) -> None:
        stop.set()
        if number == signal.SIGINT:  # A shell or a launcher may pass on the others a second time.
            signal.signal(number, signal.default_int_handler)

    for number in deferred:
        signal.signal(number, defer)
    try:
        yield stop
    finally:
        for number in deferred:
            signal.signal(number, signal.default_int_handler)


def _handled_by(handler: object) -> list[signal.Signals]:
    """Only the main thread may change how a signal is handled."""
    main = threading.current_thread() is threading.main_thread()
    return [each for each in _SIGNALS if main and signal.getsignal(each) is handler]
