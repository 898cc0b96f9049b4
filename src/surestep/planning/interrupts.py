"""Hold signals back while weights and state are being written.

Python runs a handler between any two bytecodes. One that saves a checkpoint, as on preemption, or
that raises, as for Ctrl-C, must find a step either undone or whole.
"""

# The public `signal` wraps each call in a search of two enums, which for all signals takes longer
# than a small step.
import _signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable
from contextlib import ExitStack
from itertools import compress
from types import FrameType

_SIGNALS = sorted(_signal.valid_signals())


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Hold:
    """Stands in for every Python handler, from its creation until `release` or the block's end.

    A signal that arrives while `applies` returns False is handled at once.
    """

    def __init__(self, applies: Callable[[], bool] = lambda: True) -> None:
        self._applies, self._is_on = applies, True
        self._arrived: dict[int, FrameType | None] = {}
        # Python runs handlers in the main thread only, so no other thread can be interrupted.
        found = list(map(_signal.getsignal, _SIGNALS)) if _is_main_thread() else []
        self._handlers = dict(compress(zip(_SIGNALS, found), map(callable, found)))
        try:
            for number in self._handlers:
                _signal.signal(number, self)
        except BaseException:  # From a handler that was not held yet.
            self.release()
            raise

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_on and self._applies():
            self._arrived.setdefault(number, frame)
        else:
            self._handlers[number](number, frame)

    def release(self) -> None:
        """Put the handlers back, and run those whose signals have arrived, even if one raises."""
        try:
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) is self and _is_main_thread():
                    _signal.signal(number, handler)
        finally:
            # Wherever this object still stands in, it now only passes signals on.
            self._is_on = False
            if self._arrived:
                self._deliver()

    def _deliver(self) -> None:
        with ExitStack() as calls:
            while self._arrived:
                number, frame = self._arrived.popitem()
                calls.callback(self._handlers[number], number, frame)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.release()
