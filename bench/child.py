"""An object in another process, whose death or delay the caller survives. The next call starts a new one."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bench.errors import CRASHES, OUT_OF_MEMORY, TIMED_OUT, Failed, Failure, OutOfTime

ROOT = Path(__file__).parents[1]


class Child:
    """`deadline` is on `time.monotonic`'s scale."""

    def __init__(self, host: type, env: Mapping[str, str] = os.environ, deadline: float = math.inf) -> None:
        self._host, self._env, self._deadline = host, env, deadline
        self._running: tuple[subprocess.Popen, Connection] | None = None

    def call(self, method: Callable[..., Any], *args: Any, limit: float = math.inf) -> Any:
        """Call a method of the object. It raises `Failed` if the method raises, dies or takes over `limit` seconds."""
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise OutOfTime
        process, connection = self._running = self._running or self._start()
        wait = min(left, limit)
        try:
            connection.send((self._host, method, args))
            if not connection.poll(None if wait == math.inf else wait):
                self.stop()
                raise Failed(Failure(TIMED_OUT, f"no answer within {limit:g} s")) if limit < left else OutOfTime
            answer, usable = connection.recv()
        except (EOFError, ConnectionError):
            # Its end of the connection may close a moment before it has a status.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            self.stop()
            raise Failed(cause_of_death(process.returncode)) from None
        if not usable:
            self.stop()
        if isinstance(answer, Failure):
            raise Failed(answer)
        return answer

    def stop(self) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            end_group(process)
            connection.close()

    def _start(self) -> tuple[subprocess.Popen, Connection]:
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "bench.child", str(theirs.fileno())],
                env=with_python_path(self._env, ROOT),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # the caller's standard output is for tables
                start_new_session=True,
            )
        return process, ours


def with_python_path(env: Mapping[str, str], *folders: Path) -> dict[str, str]:
    return {**env, "PYTHONPATH": os.pathsep.join(filter(None, [*map(str, folders), env.get("PYTHONPATH")]))}


def end_group(process: subprocess.Popen, patience: float = 0) -> None:
    """End a process that leads a session, and all that it started. It gets `patience` seconds to clean up."""
    if patience:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(patience)
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a dead group
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def cause_of_death(status: int) -> Failure:
    if status == -signal.SIGKILL:
        return Failure(OUT_OF_MEMORY, "its process got SIGKILL, which the kernel sends when memory runs out")
    how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
    return Failure(CRASHES, f"its process ended with {how}")


def _serve(connection: Connection) -> None:
    # If memory runs out, the kernel is to pick this process and no other of the user's.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    instance = None
    while True:
        host, method, args = connection.recv()
        instance = instance or host()
        try:
            answer = method(instance, *args)
        except Exception as error:
            answer = error.failure if isinstance(error, Failed) else Failure.of(error)
        # Out here the traceback is gone, and the tensors in its frames with it.
        connection.send((answer, not isinstance(answer, Failure) or instance.recover()))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
