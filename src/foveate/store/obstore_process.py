"""Calls obstore in a subprocess, for a process that was forked after obstore had been used.

obstore has one global runtime, whose threads a forked child lacks and cannot restart, so every
call there would hang. This file is also the subprocess's script, and imports nothing of foveate.
"""

import asyncio
import itertools
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any


async def call_obstore(store: Any, method: str, name: str, data: bytes = b"") -> bytes | None:
    """Call "put", "get" or "delete" on the object `name`. An absent object is not an error."""
    if method == "put":
        await store.put_async(name, data, use_multipart=False)
        return None
    with suppress(FileNotFoundError):
        if method == "get":
            return bytes(await (await store.get_async(name)).bytes_async())
        await store.delete_async(name)
    return None


class ObstoreProcess:
    """A subprocess that serves one store, and exits when its standard input is closed."""

    def __init__(self, store: Any) -> None:
        self.owner_pid = os.getpid()
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C must not stop it before the final commit.
        )
        self._futures: dict[int, Future[bytes | None]] = {}
        self._call_ids = itertools.count()
        self._sender = ThreadPoolExecutor(1, "foveate-obstore")
        self._sender.submit(_send_message, self._process.stdin, sys.path)
        self._setup = self._sender.submit(_send_message, self._process.stdin, store)
        threading.Thread(target=self._receive_results, daemon=True).start()

    @property
    def is_usable(self) -> bool:
        """Whether the subprocess is running, and is this process's own."""
        return self.owner_pid == os.getpid() and self._process.poll() is None

    async def call_method(self, method: str, name: str, data: bytes) -> bytes | None:
        """Run `call_obstore` in the subprocess."""
        call_id = next(self._call_ids)
        future = self._futures[call_id] = Future()
        try:
            await asyncio.shield(asyncio.wrap_future(self._setup))
            message = (call_id, method, name, data)
            await asyncio.wrap_future(
                self._sender.submit(_send_message, self._process.stdin, message)
            )
            return await asyncio.wrap_future(future)
        finally:
            del self._futures[call_id]

    def close(self) -> None:
        """Stop the subprocess."""
        if self.is_usable:
            self._process.kill()

    def _receive_results(self) -> None:
        assert self._process.stdout
        with self._process, suppress(EOFError, pickle.UnpicklingError):
            while True:
                call_id, result, error_name = pickle.load(self._process.stdout)
                with suppress(KeyError, InvalidStateError):  # The call was cancelled.
                    if error_name:
                        self._futures[call_id].set_exception(type(error_name, (OSError,), {})())
                    else:
                        self._futures[call_id].set_result(result)
        for future in list(self._futures.values()):
            with suppress(InvalidStateError):
                future.set_exception(ChildProcessError())


def _send_message(stream: IO[bytes] | None, message: object) -> None:
    assert stream
    stream.write(pickle.dumps(message))
    stream.flush()


async def _serve_calls() -> None:
    responses, sys.stdout = sys.stdout.buffer, sys.stderr
    sys.path[:] = pickle.load(sys.stdin.buffer)  # A credential provider may need the same modules.
    store, tasks = pickle.load(sys.stdin.buffer), set()

    async def serve_call(call_id: int, method: str, name: str, data: bytes) -> None:
        try:
            response = call_id, await call_obstore(store, method, name, data), ""
        except Exception as error:
            response = call_id, None, type(error).__name__
        _send_message(responses, response)

    with suppress(EOFError):
        while True:
            request = await asyncio.to_thread(pickle.load, sys.stdin.buffer)
            tasks.add(task := asyncio.create_task(serve_call(*request)))
            task.add_done_callback(tasks.discard)


if __name__ == "__main__":
    asyncio.run(_serve_calls())
