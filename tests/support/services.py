"""Real Postgres, S3 and Temporal servers on free loopback ports.

`postgres()`, `s3()` and `temporal()` are context managers that each start a private server.
`get_shared_server(postgres)` returns one that runs until the process exits. Import the `backend`
fixture to run a test on every kind of store.
"""

import atexit
import dataclasses
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.support import find_program

KINDS = ["memory", "sqlite", "sqlite+directory", "postgres", "postgres+s3"]


def make_backend_params(kinds):
    """Return pytest parameters for `kinds`, marking those that need a server as slow."""
    return [
        pytest.param(kind, marks=[pytest.mark.slow] if "postgres" in kind or "s3" in kind else [])
        for kind in kinds
    ]


def find_free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


def wait_until(predicate, ignored_errors=(), seconds=60):
    """Poll `predicate` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(*ignored_errors):
            if result := predicate():
                return result
        time.sleep(0.05)
    return predicate() or pytest.fail(f"The condition was still false after {seconds} s.")


class PostgresServer:
    def __init__(self, directory):
        self.directory, [self.port], self._process = directory, find_free_ports(1), None
        # Postgres does not run as root.
        self._user = "nobody" if os.name == "posix" and os.geteuid() == 0 else None
        if self._user:
            shutil.chown(directory, self._user)
        options = ["-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        self._run_program("initdb", "-D", "db", *options)

    def start(self):
        # The server is not daemonized, so that a signal to the tests' process group stops it too.
        options = ["-D", "db", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F", "-N", "300"]
        self._process = subprocess.Popen(
            [find_program("postgres"), *options],
            user=self._user,
            cwd=self.directory,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        probe_command = [
            find_program("pg_isready"),
            "-q",
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-U",
            "postgres",
        ]
        wait_until(lambda: subprocess.run(probe_command).returncode == 0)

    def stop(self):
        """Simulate a crash: stop without a checkpoint, and drop every client connection."""
        if self._process and self._process.poll() is None:
            self._run_program("pg_ctl", "-D", "db", "-m", "immediate", "-W", "stop")
            self._process.wait()

    def create_database(self):
        """Create an empty database and return its URL."""
        import psycopg

        server, name = f"postgresql://postgres@127.0.0.1:{self.port}", f"t{uuid.uuid4().hex}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as db:
            db.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def _run_program(self, name, *arguments):
        command = [find_program(name), *arguments]
        subprocess.run(
            command, user=self._user, cwd=self.directory, check=True, stdout=subprocess.DEVNULL
        )


class PgBouncerServer:
    """A pooler in transaction mode, with two server connections to each database of `upstream`."""

    def __init__(self, directory, upstream):
        self.directory, [self.port], self._process = directory, find_free_ports(1), None
        self._upstream = upstream
        directory.chmod(0o755)
        (directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={upstream.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n"
        )

    def start(self):
        self._process = subprocess.Popen(
            [find_program("pgbouncer"), "pgbouncer.ini"],
            user="nobody" if os.geteuid() == 0 else None,
            cwd=self.directory,
            stderr=subprocess.DEVNULL,
        )
        address = ("127.0.0.1", self.port)
        wait_until(lambda: not socket.create_connection(address).close(), (OSError,))

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def create_database(self):
        return self._upstream.create_database().replace(
            f":{self._upstream.port}/", f":{self.port}/"
        )


class S3Server:
    """A SeaweedFS server with one bucket."""

    bucket = "media"

    def __init__(self, directory):
        import boto3
        from botocore.config import Config

        self.directory, self._ports, self._process = directory, find_free_ports(8), None
        self.endpoint = f"http://127.0.0.1:{self._ports[0]}"
        self.client = boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id="test",
            aws_secret_access_key="test",
            region_name="us-east-1",
            config=Config(retries={"total_max_attempts": 1}, proxies={}),
        )
        # With explicit keys, obstore does not search for other credentials.
        self.options = {
            "endpoint": self.endpoint,
            "access_key_id": "test",
            "secret_access_key": "test",
            "region": "us-east-1",
            "client_options": {"allow_http": True},
        }

    def start(self):
        from botocore.exceptions import BotoCoreError, ClientError

        components = ("s3", "master", "volume", "filer")
        flags = [f"-{part}.port{kind}" for part in components for kind in ("", ".grpc")]
        self._process = subprocess.Popen(
            [
                *(
                    find_program("weed"),
                    "server",
                    f"-dir={self.directory}",
                    "-s3",
                    "-s3.port.iceberg=0",
                ),
                *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
                *("-master.volumeSizeLimitMB=256", "-volume.max=50"),
                *(f"{flag}={port}" for flag, port in zip(flags, self._ports, strict=True)),
            ],
            env=os.environ | {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"},
            cwd=self.directory,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

        def write_probe_object():
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=self.bucket)
            return self.client.put_object(Bucket=self.bucket, Key="ready", Body=b"x" * 4096)

        wait_until(write_probe_object, (BotoCoreError, ClientError))

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    @contextmanager
    def pause(self):
        """Freeze the server, so that it accepts connections and never responds."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def read_objects(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.bucket, Prefix=prefix
        )
        keys = [item["Key"] for page in pages for item in page.get("Contents", ())]
        return {k: self.client.get_object(Bucket=self.bucket, Key=k)["Body"].read() for k in keys}


class TemporalServer:
    def __init__(self, directory):
        self.directory, self._ports, self._process = directory, find_free_ports(3), None
        self.address = f"127.0.0.1:{self._ports[0]}"

    def start(self):
        flags = zip(("--port", "--http-port", "--metrics-port"), self._ports, strict=True)
        self._process = subprocess.Popen(
            [
                *(find_program("temporal"), "server", "start-dev", "--headless", "--ip=127.0.0.1"),
                *(f"{flag}={port}" for flag, port in flags),
            ],
            cwd=self.directory,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        probe_command = [find_program("temporal"), "workflow", "count", "--address", self.address]
        wait_until(lambda: subprocess.run(probe_command, capture_output=True).returncode == 0)

    stop = S3Server.stop


@contextmanager
def _run_server(server_class, *arguments):
    # The user that Postgres runs as has no permission to enter pytest's temporary directory.
    with tempfile.TemporaryDirectory(prefix="foveate-", ignore_cleanup_errors=True) as directory:
        server = server_class(Path(directory), *arguments)
        try:
            server.start()
            yield server
        finally:
            server.stop()


postgres = functools.partial(_run_server, PostgresServer)
pgbouncer = functools.partial(_run_server, PgBouncerServer)
s3 = functools.partial(_run_server, S3Server)
temporal = functools.partial(_run_server, TemporalServer)


@functools.cache
def get_shared_server(start):
    stack = ExitStack()
    server = stack.enter_context(start())
    atexit.register(stack.close)
    return server


@dataclasses.dataclass
class Backend:
    """An empty store with a current schema. Build an agent with `**backend.settings`."""

    kind: str
    url: str | None = None
    blob_url: str | None = None
    blob_options: dict = dataclasses.field(default_factory=dict)

    @classmethod
    async def create(cls, kind, directory, *, database=None, bucket=None):
        from foveate import RunStore

        backend = cls(kind)
        if kind.startswith("sqlite"):
            backend.url = f"sqlite:///{directory}/store/runs.db"
        if kind.startswith("postgres"):
            backend.url = (database or get_shared_server(postgres)).create_database()
            await (store := RunStore(backend.url)).migrate()
            await store.aclose()
        if kind.endswith("directory"):
            backend.blob_url = str(directory / "objects")
        if kind.endswith("s3"):
            backend.blob_url = f"s3://{S3Server.bucket}/{uuid.uuid4().hex}"
            backend.blob_options = (bucket or get_shared_server(s3)).options
        return backend

    @classmethod
    def from_environment(cls):
        """Reconstruct the backend in a subprocess that was started with `environment`."""
        return cls(**json.loads(os.environ["FOVEATE_TEST_BACKEND"]))

    @property
    def environment(self):
        return os.environ | {"FOVEATE_TEST_BACKEND": json.dumps(dataclasses.asdict(self))}

    @property
    def settings(self):
        from foveate import ObjectBlobStore

        objects = self.blob_url and ObjectBlobStore(self.blob_url, **self.blob_options)
        return {"database_url": self.url, "blob_store": objects}

    def read_objects(self):
        """Return the objects in the directory or the shared bucket by name, except the marker."""
        if self.kind.endswith("s3"):
            objects = get_shared_server(s3).read_objects(self.blob_url.rpartition("/")[2])
        else:
            files = Path(self.blob_url).rglob("*") if self.blob_url else ()
            objects = {str(file): file.read_bytes() for file in files if file.is_file()}
        return {name: data for name, data in objects.items() if "foveate-store" not in name}


@pytest.fixture(params=make_backend_params(KINDS))
async def backend(request, tmp_path):
    return await Backend.create(request.param, tmp_path)
