"""The differences between SQLite and Postgres. Statements use `?` placeholders for both."""

import errno
import os
import re
import shutil
import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from foveate.concurrency.forking import ProcessLock
from foveate.core.errors import StoreError
from foveate.core.optional_imports import require_extra

Row = tuple[Any, ...]
_LOCK_TIMEOUT_SECONDS = 30
# If this process freezes in a transaction, the idle timeout releases its row locks, so that another
# process can take over its runs. A transaction that times out on a lock frees its connection for
# other work, and is retried. The settings are local to the transaction, as a pooler requires.
_POSTGRES_BEGIN = (
    "BEGIN ISOLATION LEVEL READ COMMITTED;"
    "SELECT extract(epoch FROM clock_timestamp())::float8,"
    " set_config('idle_in_transaction_session_timeout', '30s', true),"
    " set_config('lock_timeout', '500ms', true), set_config('statement_timeout', '60s', true)"
)
# A deadlock, a serialization failure and a lock timeout.
_LOCK_SQLSTATES = ("40P01", "40001", "55P03")
# A connection error, a shutdown, too many connections, an idle timeout, and a demoted primary.
_CONNECTION_SQLSTATES = ("08", "57P", "53300", "25P03", "25006")
_DISK_FULL_MESSAGE = (
    "The database's disk is full. Purge or collect attachments, or free other space, and then "
    "resume the runs. Never delete a -wal file, which contains committed data."
)
_RESERVED_BYTES = 2**20
_MAX_PENDING_LOG_BYTES = 4 * 2**20  # SQLite checkpoints automatically at this size.
_MAX_IN_LIST_ITEMS = 500
_MAX_MAPPED_BYTES = 2**31
# In order of increasing frequency in English. The last three are slow at the start of a pattern.
_COMMON_CHARACTERS = "kvbywgpfmucdlhrsnioate *?["
# By default libpq waits many minutes for an unreachable server. The URL overrides these settings.
_POSTGRES_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 20,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
}
_creation_lock = ProcessLock()


class Connection(ABC):
    """A blocking database connection, used by one thread at a time.

    Attributes:
        now: The Unix time at which the transaction began, by the clock that all clients share.
        error_type: The base class of the driver's exceptions.
    """

    now: float
    error_type: type[Exception]

    @abstractmethod
    def begin_transaction(self, write: bool) -> None:
        """Start a transaction and set `now`. On SQLite, `write` takes the write lock at once."""

    @abstractmethod
    def execute(self, statement: str, *parameters: object) -> list[Row]:
        """Execute `statement` and return all of its rows."""

    @abstractmethod
    def execute_many(self, statement: str, rows: Sequence[Row]) -> None:
        """Execute `statement` once for each tuple of parameters in `rows`."""

    @abstractmethod
    def has_table(self, name: str) -> bool:
        """Return whether the table `name` exists."""

    @abstractmethod
    def convert_error(self, error: Exception) -> StoreError:
        """Convert a driver's exception. The reasons "unreachable" and "locked" are transient."""

    @abstractmethod
    def close(self) -> None:
        """Close the connection."""

    def require_free_space(self, size: int) -> None:  # noqa: B027
        """Raise `StoreError` if storing `size` bytes would leave no space to delete data."""

    @contextmanager
    def optimize_for_scan(self) -> Iterator[None]:
        """Within the block, speed up queries that read all of a large table."""
        yield

    def format_row_lock(self, mode: str) -> str:
        """Return the clause that locks a query's rows. SQLite locks the whole database instead."""
        return ""

    @abstractmethod
    def format_substring_test(self, column: str, substring: str) -> tuple[str, list[str]]:
        """Return a condition that `column` contains `substring`, and its parameters."""

    def execute_in_batches(
        self, statement: str, parameters: Row, items: Sequence[str]
    ) -> list[Row]:
        """Execute a statement with an `IN (...)` list of any length.

        Args:
            statement: SQL with a literal `IN (...)` after all of its other placeholders.
            parameters: The values of those other placeholders.
            items: The values of the `IN` list.

        Returns:
            The rows of all batches.
        """
        rows = []
        for start in range(0, len(items), _MAX_IN_LIST_ITEMS):
            batch = items[start : start + _MAX_IN_LIST_ITEMS]
            placeholders = ",".join("?" * len(batch))
            rows += self.execute(statement.replace("...", placeholders), *parameters, *batch)
        return rows


class SQLiteConnection(Connection):
    """A connection to the SQLite file at `path`, or to a new in-memory database if it is None."""

    error_type = sqlite3.Error

    def __init__(self, path: Path | None) -> None:
        self._path = path.resolve() if path else None
        try:
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                _create_private_file(path)
            self._db = sqlite3.connect(
                path or ":memory:",
                timeout=_LOCK_TIMEOUT_SECONDS,
                isolation_level=None,
                check_same_thread=False,
            )
            if path and not self.execute("PRAGMA page_count")[0][0]:
                self.execute("PRAGMA auto_vacuum=INCREMENTAL")  # Only an empty file accepts it.
            self._enable_wal()
            self._db.executescript("PRAGMA synchronous=FULL; PRAGMA secure_delete=ON")
        except (OSError, sqlite3.Error) as error:
            if _is_disk_full(error):
                raise self.convert_error(error) from None
            reason = error.strerror if isinstance(error, OSError) else error
            raise StoreError(f"The SQLite file cannot be opened: {reason}.") from None

    def _enable_wal(self) -> None:
        # When processes race to open a new file, this pragma ignores SQLite's busy timeout.
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        while True:
            try:
                self.execute("PRAGMA journal_mode=WAL")
                return
            except sqlite3.OperationalError as error:
                if "locked" not in str(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def begin_transaction(self, write: bool) -> None:
        self._db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        self.now = time.time()

    def execute(self, statement: str, *parameters: object) -> list[Row]:
        return self._db.execute(statement, parameters).fetchall()

    def execute_many(self, statement: str, rows: Sequence[Row]) -> None:
        self._db.executemany(statement, rows)

    def format_substring_test(self, column: str, substring: str) -> tuple[str, list[str]]:
        # GLOB skips quickly to each occurrence of its first character. Testing the suffix that
        # starts with the rarest character first halves the time of a scan.
        suffix = substring[substring.index(min(substring, key=_COMMON_CHARACTERS.find)) :]
        texts = dict.fromkeys((suffix, substring))
        patterns = ["*" + re.sub(r"[*?[]", r"[\g<0>]", text) + "*" for text in texts]
        return " AND ".join([f"{column} GLOB ?"] * len(patterns)), patterns

    def has_table(self, name: str) -> bool:
        return bool(self.execute("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    def convert_error(self, error: Exception) -> StoreError:
        if _is_disk_full(error):
            return StoreError(_DISK_FULL_MESSAGE, reason="disk_full")
        return StoreError(f"The database failed: {get_first_line(error)}")

    def require_free_space(self, size: int) -> None:
        # Bytes are written to the log and then copied to the file. If that copy does not fit, the
        # log can never be truncated, and even a deletion fails.
        with suppress(OSError):
            if self._path and (usage := shutil.disk_usage(self._path.parent)).total:
                log_bytes = min(os.path.getsize(f"{self._path}-wal"), _MAX_PENDING_LOG_BYTES)
                if usage.free < 2 * size + log_bytes + _RESERVED_BYTES:
                    raise StoreError(_DISK_FULL_MESSAGE, reason="disk_full")

    @contextmanager
    def optimize_for_scan(self) -> Iterator[None]:
        # A memory map saves a system call for each page. It is not permanent, because it turns a
        # disk error into a signal and prevents Windows from shrinking the file.
        self.execute(f"PRAGMA mmap_size = {_MAX_MAPPED_BYTES}")
        try:
            yield
        finally:
            self.execute("PRAGMA mmap_size = 0")

    def truncate_wal(self) -> bool:
        """Checkpoint and truncate the write-ahead log, and return False if a reader prevents it."""
        # The checkpoint has the write lock while it waits, so it must not wait long.
        self.execute("PRAGMA busy_timeout = 20")
        try:
            return not self.execute("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]
        finally:
            self.execute(f"PRAGMA busy_timeout = {_LOCK_TIMEOUT_SECONDS * 1000}")

    def release_free_pages(self, max_count: int) -> bool:
        """Shrink the file by up to `max_count` unused pages, and return whether more remain."""
        [(before,)] = self.execute("PRAGMA freelist_count")
        if before:
            self._db.executescript(f"PRAGMA incremental_vacuum({max_count})")
        return bool(0 < self.execute("PRAGMA freelist_count")[0][0] < before)

    def close(self) -> None:
        self._db.close()


class PostgresConnection(Connection):
    """A connection to the Postgres database at `url`, which reconnects between transactions."""

    def __init__(self, url: str) -> None:
        with require_extra("postgres", "Postgres"):
            import psycopg
        self.error_type = psycopg.Error
        try:
            options = psycopg.conninfo.conninfo_to_dict(url)
            settings: dict[str, Any] = {**_POSTGRES_DEFAULTS, **options, "client_encoding": "utf8"}
            # A prepared statement belongs to a session, which a pooler does not preserve.
            self._connect = partial(
                psycopg.connect, autocommit=True, prepare_threshold=None, **settings
            )
            self._db = self._connect()
        except psycopg.ProgrammingError:  # Its message quotes the URL, including the password.
            raise StoreError("The Postgres URL is malformed. Check its percent-encoding.") from None
        except psycopg.Error as error:
            message = f"Postgres cannot be reached: {get_first_line(error)}"
            raise StoreError(message, reason="unreachable") from None

    def begin_transaction(self, write: bool) -> None:
        try:
            cursor = self._db.execute(_POSTGRES_BEGIN)
        except self.error_type:  # The connection broke while idle, so no work was lost.
            self._db.close()
            self._db = self._connect()
            cursor = self._db.execute(_POSTGRES_BEGIN)
        cursor.nextset()
        self.now = cursor.fetchall()[0][0]

    def execute(self, statement: str, *parameters: object) -> list[Row]:
        cursor = self._db.execute(statement.replace("?", "%s"), parameters, binary=True)
        return cursor.fetchall() if cursor.description else []

    def execute_many(self, statement: str, rows: Sequence[Row]) -> None:
        self._db.cursor().executemany(statement.replace("?", "%s"), rows)

    def format_row_lock(self, mode: str) -> str:
        return f" FOR {mode}"

    def format_substring_test(self, column: str, substring: str) -> tuple[str, list[str]]:
        return f"strpos({column}, ?) > 0", [substring]

    def has_table(self, name: str) -> bool:
        # Unlike `to_regclass`, a catalogue query finds a table created during a wait for a lock.
        query = "SELECT 1 FROM pg_tables WHERE tablename = ? AND schemaname = current_schema()"
        return bool(self.execute(query, name))

    def convert_error(self, error: Exception) -> StoreError:
        sqlstate, reason = getattr(error, "sqlstate", None) or "", None
        if sqlstate == "53100":
            return StoreError(_DISK_FULL_MESSAGE, reason="disk_full")
        if sqlstate in _LOCK_SQLSTATES:
            reason = "locked"
        elif self._db.closed or sqlstate.startswith(_CONNECTION_SQLSTATES):
            reason = "unreachable"
            self._db.close()  # After a failover, the next connection reaches the new primary.
        return StoreError(f"The database failed: {get_first_line(error)}", reason=reason)

    def close(self) -> None:
        self._db.close()


def _create_private_file(path: Path) -> None:
    """Create `path` with mode 0600, which SQLite copies to the -wal and -shm files."""
    # Closing a file drops this process's locks on it, so no connection may open it meanwhile.
    with _creation_lock, suppress(FileExistsError):
        os.close(os.open(path.resolve(), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def _is_disk_full(error: Exception) -> bool:
    name = getattr(error, "sqlite_errorname", None)
    is_enospc = isinstance(error, OSError) and error.errno == errno.ENOSPC
    return is_enospc or name in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")


def get_driver(url: str | None) -> tuple[str, Callable[[], Connection]]:
    """Select the driver for a database URL, without connecting.

    Args:
        url: A SQLite or Postgres URL, or None for an in-memory database.

    Returns:
        The kind ("memory", "sqlite" or "postgres"), and a function that opens a connection.

    Raises:
        ValueError: `url` is not a valid database URL.
    """
    # An empty URL is usually an unset variable, so it is rejected instead of selecting memory.
    url = "sqlite://" if url is None else str(url)
    kind, location = _split_url(url)
    if kind == "postgres":
        # libpq would parse the rest of such a password as the host, and quote it in its error.
        if re.match(r"[^@/]*[@/][^?]*@", location):
            raise ValueError("In a Postgres URL's user or password, write @ as %40 and / as %2F.")
        # `ssl` is asyncpg's name for libpq's `sslmode`.
        location = re.sub(r"(?<=[?&])ssl=", "sslmode=", location)
        return "postgres", partial(PostgresConnection, f"postgresql://{location}")
    path = get_sqlite_path(url)
    return "sqlite" if path else "memory", partial(SQLiteConnection, path)


def get_sqlite_path(url: str) -> Path | None:
    """Return the absolute path in a SQLite URL, or None for an in-memory or Postgres URL."""
    kind, location = _split_url(url)
    if kind != "sqlite" or (path := location[1:].partition("?")[0]) in ("", ":memory:"):
        return None
    return Path(path).expanduser().absolute()


def _split_url(url: str) -> tuple[str, str]:
    match = re.fullmatch(r"(sqlite|postgres)(?:ql)?(?:\+\w+)?://(.*)", url, re.S)
    if not match or (match[1] == "sqlite" and match[2][:1] not in ("", "/")):
        # The message omits `url`, which may contain a password.
        raise ValueError(
            "The database URL must have the form sqlite:///file.db or postgresql://host/database."
        )
    return match[1], match[2]


def get_first_line(error: Exception) -> str:
    """Return the first line of an error message. Later lines from Postgres quote row data."""
    return str(error).strip().partition("\n")[0]
