"""Replacements of torch's functions that last only while psg is at work."""

import contextlib
import threading
from collections.abc import Callable


class Overrides:
    """In place for as long as any thread is inside. `install` puts their undoing on the stack that it is given."""

    def __init__(self, install: Callable[[contextlib.ExitStack], None]) -> None:
        self._install = install
        self._lock, self._users, self._stack = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._install(self._stack)
            self._users += 1

    def __exit__(self, *details: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()
