"""Hold signals back while weights and state are being written.

Python runs a handler between any two bytecodes. One that saves a checkpoint, as on preemption, or
that raises, as for Ctrl-C, must find a step either undone or whole.
"""

# The public `signal` wraps each call in a search of two enums, which for all signals takes longer
# than a small step.
import _signal  # type: ignore[import-not-found]
import ctypes
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from itertools import compress
from types import FrameType

_SIGNALS = sorted(_signal.valid_signals())

# Setting a Python handler also resets the C one, which faulthandler or asyncio may have changed.
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_Action = ctypes.c_int64 * 32
"""Room for a `struct sigaction` on any platform."""


def _set_python_handler(number: int, handler: object) -> None:
    _sigaction(number, None, action := _Action())
    _signal.signal(number, handler)
    _sigaction(number, action, None)


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Hold:
    """Stands in for every Python handler, from its creation until `release` or the block's end.

    `applies` is told whether a signal has come before. If it says no, that one is handled at once.
    """

    def __init__(self, applies: Callable[[bool], bool] = lambda _: True) -> None:
        self._applies, self._is_on = applies, True
        self._arrived: dict[int, FrameType | None] = {}
        # Python runs handlers in the main thread only, so no other thread can be interrupted.
        found = list(map(_signal.getsignal, _SIGNALS)) if is_main_thread() else []
        self._handlers = dict(compress(zip(_SIGNALS, found), map(callable, found)))
        try:
            for number in self._handlers:
                _set_python_handler(number, self)
        except BaseException:  # From a handler that was not held yet.
            self.release()
            raise

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_on and self._applies(number in self._arrived):
            self._arrived.setdefault(number, frame)
        else:
            self._arrived.pop(number, None)
            self._handlers[number](number, frame)

    def release(self) -> None:
        """Put the handlers back, and run those whose signals have arrived, even if one raises."""
        try:
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) is self and is_main_thread():
                    _set_python_handler(number, handler)
        finally:
            # If this object is still installed as a handler, it now only passes signals on.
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
