"""One worker process, as seen from its parent."""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from typing import IO, Any, cast

from foveate.core.errors import FoveateError

# An allowlist, so that no API key or database URL reaches the code that parses untrusted files.
_INHERITED_VARIABLES = frozenset(
    "HOME LANG LC_ALL LC_CTYPE TZ PATH TMPDIR TEMP TMP SYSTEMROOT WINDIR LD_LIBRARY_PATH "  # noqa: SIM905
    "DYLD_LIBRARY_PATH FONTCONFIG_FILE FONTCONFIG_PATH XDG_DATA_HOME XDG_DATA_DIRS PYTHONHOME "
    "PYTHONDONTWRITEBYTECODE PYTHONPYCACHEPREFIX".split()
)


class WorkerExitedError(Exception):
    """The worker crashed or was killed during a call."""


class WorkerProcess:
    """A fresh interpreter that executes one call at a time. Its methods block."""

    def __init__(self) -> None:
        import psutil

        environment = {k: v for k, v in os.environ.items() if k in _INHERITED_VARIABLES}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, filter(None, sys.path)))
        environment["OPENBLAS_NUM_THREADS"] = "1"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "foveate.media.worker_main", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # Decoders quote a file's content in their warnings.
            env=environment,
            start_new_session=True,
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        self._statistics = psutil.Process(self._process.pid)
        self._statistics_error = psutil.Error

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> None:
        try:
            pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError):
            raise FoveateError(
                "A file conversion process could not start. Check that sys.executable is a Python "
                "interpreter that can import foveate."
            ) from None

    def execute_call(
        self, function: Any, arguments: tuple[Any, ...], timeout_seconds: float
    ) -> Any:
        """Return the function's value, or raise its `FoveateError` or `WorkerExitedError`."""
        try:
            # Pickling to the pipe writes large bytes objects without copying them.
            call = (function, arguments, timeout_seconds)
            pickle.dump(call, self._requests, pickle.HIGHEST_PROTOCOL)
            self._requests.flush()
            value, error = pickle.load(self._replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise WorkerExitedError from None
        if error:
            raise error
        return value

    def get_memory_bytes(self) -> int:
        """Return the resident memory, or 0 if the process has exited."""
        with suppress(self._statistics_error):
            return int(self._statistics.memory_info().rss)
        return 0

    def kill(self) -> None:
        """Stop the process from any thread. A blocked `execute_call` then raises."""
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._requests.close()
        self._replies.close()

    def detach_after_fork(self) -> None:
        """In a forked child, release the pipes without disturbing the parent's use of them."""
        null_descriptor = os.open(os.devnull, os.O_RDWR)
        for pipe in (self._requests, self._replies):
            with suppress(ValueError):  # Another thread had closed it.
                os.dup2(null_descriptor, pipe.fileno(), inheritable=False)
        os.close(null_descriptor)
        self._process.returncode = 0
