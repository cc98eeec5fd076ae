import asyncio
import traceback

import pytest

from foveate import (
    Agent,
    BlobNotFoundError,
    MockLLM,
    ObjectBlobStore,
    RunNotFoundError,
    RunStore,
    SchemaOutOfDateError,
    StoreError,
    ToolResult,
)
from foveate.store import SchemaStatus, eviction, schema
from tests.store.common import capture, execute_sql, on_backends, on_databases
from tests.support.fixtures import get_media, make_call, make_image
from tests.support.services import find_free_ports, get_shared_server, postgres

CURRENT_VERSION = len(schema._MIGRATIONS)


@pytest.mark.slow
async def test_postgres_migrates_only_on_request_and_safely_in_parallel():
    url = get_shared_server(postgres).create_database()
    agent = Agent(MockLLM(["ok"]), database_url=url)
    with pytest.raises(SchemaOutOfDateError, match="foveate db migrate"):
        await agent.run("Hi")
    assert await agent.store.schema_status() == SchemaStatus(0, CURRENT_VERSION)
    statuses = await asyncio.gather(*(RunStore(url).migrate() for _ in range(5)))
    assert set(statuses) == {SchemaStatus(CURRENT_VERSION, CURRENT_VERSION)}
    assert (await agent.run("Hi")).answer == "ok"


async def test_new_sqlite_file_can_be_opened_concurrently(tmp_path):
    stores = [RunStore(f"sqlite:///{tmp_path}/new/runs.db") for _ in range(10)]
    assert await asyncio.gather(*(store.count_runs() for store in stores)) == [0] * 10


async def test_sqlite_files_are_private(tmp_path):
    async with RunStore(f"sqlite:///{tmp_path}/runs.db"):
        modes = {file.name: file.stat().st_mode & 0o777 for file in tmp_path.iterdir()}
    assert modes == dict.fromkeys(["runs.db", "runs.db-wal", "runs.db-shm"], 0o600)


async def test_existing_sqlite_file_retains_its_mode(tmp_path):
    (path := tmp_path / "runs.db").touch()
    path.chmod(0o660)  # An operator shares it between the accounts of a server and a worker.
    async with RunStore(f"sqlite:///{path}"):
        assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o660}


@on_databases
async def test_migration_is_atomic(make_agent, backend, monkeypatch):
    await make_agent().run("Hi", run_id="r")
    migrations, migration = schema._MIGRATIONS, "ALTER TABLE foveate_runs ADD later TEXT"
    monkeypatch.setattr(schema, "_MIGRATIONS", [*migrations, f"{migration}; SELECT nonsense"])
    with pytest.raises(StoreError):
        await make_agent().store.migrate()
    monkeypatch.setattr(schema, "_MIGRATIONS", [*migrations, migration])
    if backend.kind == "postgres":
        with pytest.raises(SchemaOutOfDateError, match="foveate db migrate"):
            await make_agent().resume("r")
        await make_agent().store.migrate()
    assert (await make_agent().resume("r")).answer == "ok"
    assert execute_sql(backend, "SELECT later FROM foveate_runs") == [(None,)]


@on_databases
async def test_database_from_newer_release_is_rejected_unchanged(make_agent, backend):
    await make_agent().run("Hi")
    execute_sql(backend, "UPDATE foveate_store SET version = version + 1")
    agent = make_agent()
    for operation in (agent.store.list_runs, agent.store.migrate, lambda: agent.run("Hi")):
        with pytest.raises(SchemaOutOfDateError, match="Upgrade foveate"):
            await operation()
    assert await agent.store.schema_status() == SchemaStatus(CURRENT_VERSION + 1, CURRENT_VERSION)


@on_databases
async def test_common_url_variants_are_accepted(make_agent, backend):
    await make_agent().run("Hi")
    location = backend.url.partition("://")[2]
    spellings = {
        "sqlite": [f"sqlite+aiosqlite://{location}", f"sqlite+pysqlite://{location}?timeout=5"],
        "postgres": [
            f"postgres://{location}?connect_timeout=30",
            f"postgresql+asyncpg://{location}?ssl=disable",
            f"postgresql+psycopg2://{location.replace('@', ':p%40ss%2F@')}?application_name=a@b",
        ],
    }
    for url in spellings[backend.kind]:
        async with RunStore(url) as store:
            assert await store.count_runs() == 1


async def test_relative_paths_are_resolved_at_construction(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"database_url": "sqlite:///a b.db", "blob_store": ObjectBlobStore("my #1 files")}
    agent = Agent(MockLLM(["ok"]), **settings)
    monkeypatch.chdir(tmp_path.parent)
    await agent.run(["Hi", make_image()])
    assert (tmp_path / "a b.db").exists() and any((tmp_path / "my #1 files").iterdir())


@pytest.mark.parametrize(
    "url",
    [
        "",
        "runs.db",
        "sqlite://runs.db",
        "mysql://me:hunter2@127.0.0.1/db",
        "postgres://me:a@hunter2@127.0.0.1/db",
        "postgres://me:hunter2/a@127.0.0.1/db",
    ],
)
def test_invalid_url_raises_at_construction(url):
    with pytest.raises(ValueError, match="URL") as raised:
        RunStore(url)
    assert "hunter2" not in str(raised.value)


async def test_connection_error_omits_password_and_path(tmp_path):
    (tmp_path / "text.db").write_text("This is not a database. " * 100)
    secret, [port] = "hunter" + "2", find_free_ports(1)
    for url in (
        f"postgres://me:{secret}@127.0.0.1:{port}/db",
        f"postgres://me:{secret}%zz@127.0.0.1:{port}/db",
        f"sqlite:///{tmp_path}/text.db",
        f"sqlite:///{tmp_path}/text.db/runs.db",
        f"sqlite:///{tmp_path}",
    ):
        with pytest.raises(StoreError) as raised:
            await RunStore(url).open()
        formatted = "".join(traceback.format_exception(raised.value))
        assert secret not in formatted and str(tmp_path) not in formatted


@on_backends("memory")
async def test_memory_eviction_retains_paused_run_and_its_history(make_agent, monkeypatch):
    monkeypatch.setattr(eviction, "MAX_BYTES", 2**20)
    agent = make_agent(
        lambda r: make_call("capture") if r.turns[-1].text == "Wait." else "ok", tools=[capture]
    )
    await agent.run(["Hi", make_image(noise=100_000)], run_id="earlier")
    [pending] = (await agent.run("Wait.", runs=["earlier"], run_id="paused")).pending
    refs = []
    for n in range(1, 30):
        result = await agent.run(["Hi", make_image(n, noise=100_000)], run_id=f"r{n}")
        refs += result.messages[0].media
    with pytest.raises(BlobNotFoundError):
        await agent.blobs.read(refs[0])
    assert await agent.blobs.read(refs[-1])
    assert (await agent.run("The run is retained after its files.", runs=["r1"])).notices[
        0
    ].code == "missing"
    for _ in range(60):
        await agent.run("words " * 10_000)
    assert await agent.store._database.read(eviction._get_used_bytes) < 2 * eviction.MAX_BYTES
    with pytest.raises(RunNotFoundError):
        await agent.store.get_run("r1")
    await agent.submit_tool_results("paused", [ToolResult("capture", pending.id, "done")])
    assert len(get_media(agent.provider.requests[-1])) == 1
