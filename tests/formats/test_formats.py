"""Every released storage format opens without loss, and its runs can be continued."""

import json
import sqlite3
import typing
from contextlib import closing
from pathlib import Path

import pytest

from foveate import InvalidMediaError, RunStore, ToolResult
from foveate.core.entries import Entry, encode_entry, remove_private_fields
from foveate.store import schema
from foveate.store.run_search import RunQuery
from tests.formats.write import build_agent
from tests.support import services
from tests.support.fixtures import get_media, get_text, get_tool_results

DUMPS = sorted(Path(__file__).parent.glob("version*.sql"))


def get_dump_version(dump):
    return int(dump.stem.removeprefix("version").partition("_")[0])


@pytest.fixture(params=DUMPS, ids=lambda dump: dump.stem)
def released_database(request, tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as db:
        db.executescript(request.param.read_text("utf-8"))
        yield db, get_dump_version(request.param)


@pytest.fixture(params=services.make_backend_params(["sqlite", "postgres"]))
async def database_url(request, released_database, tmp_path, monkeypatch):
    db, version = released_database
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/old.db"
    store = RunStore(
        database_url := services.get_shared_server(services.postgres).create_database()
    )
    with monkeypatch.context() as patch:
        patch.setattr(schema, "_MIGRATIONS", schema._MIGRATIONS[:version])
        await store.migrate()
    import psycopg

    with psycopg.connect(database_url) as postgres:
        if not db.execute("PRAGMA table_info(foveate_summaries)").fetchall():
            postgres.execute("DROP TABLE IF EXISTS foveate_summaries")
        for (table,) in db.execute(
            "SELECT name FROM sqlite_master WHERE type = 'table'"
        ).fetchall():
            postgres.execute(f"DELETE FROM {table}")
            for row in db.execute(f"SELECT * FROM {table}"):
                postgres.execute(f"INSERT INTO {table} VALUES ({','.join(['%s'] * len(row))})", row)
    await store.migrate()
    await store.aclose()
    return database_url


async def test_current_version_has_fixture_with_every_entry_type():
    assert get_dump_version(DUMPS[-1]) == (await RunStore().schema_status()).expected
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(DUMPS[-1].read_text("utf-8"))
        kinds = {
            json.loads(row[0])["type"] for row in db.execute("SELECT entry FROM foveate_entries")
        }
    assert kinds == {entry.__struct_config__.tag for entry in typing.get_args(Entry)}


async def test_every_entry_and_blob_is_read_unchanged(released_database, database_url):
    db, _ = released_database
    rows = db.execute("SELECT tenant, run_id, seq, entry FROM foveate_entries").fetchall()
    blobs = db.execute("SELECT tenant, root, sha256, data FROM foveate_blobs").fetchall()
    assert len(rows) > 40 and len(blobs) > 3
    async with RunStore(database_url) as store:
        for tenant, run_id, seq, entry in rows:
            [event] = await store.read_events(
                run_id, after=seq - 1, limit=1, tenant_id=tenant or None
            )
            loaded = (await store.journal.load_entries(tenant or None, [run_id]))[run_id][seq - 1]
            assert json.loads(encode_entry(loaded)) == json.loads(entry)
            assert event.entry == remove_private_fields(loaded)
        for tenant, original_sha256, sha256, data in blobs:
            assert await store.blobs.read_blob(tenant or None, original_sha256, sha256) == data
        [run] = await store.list_runs(tenant_id="acme", metadata={"ticket": 7})
    assert (run.run_id, run.status) == ("finished", "success")


async def test_every_stored_run_can_be_found(released_database, database_url):
    db, _ = released_database
    [(run_count,)] = db.execute("SELECT count(*) FROM foveate_runs")
    async with RunStore(database_url) as store:
        page = await store.search.find_runs(RunQuery(), limit=50, offset=0)
        [group] = (await store.search.find_runs(RunQuery(text="go."), limit=50, offset=0)).groups
    assert page.run_count == run_count > page.item_count
    assert [(run.info.run_id, run.summary.step_count) for run in group.runs] == [("crashed", 3)]


async def test_references_include_run_that_only_replayed_the_file(released_database, database_url):
    db, _ = released_database
    originals = db.execute("SELECT root FROM foveate_refs WHERE run_id = 'erased'").fetchall()
    async with RunStore(database_url) as store:
        references = [await store.blobs.references(sha256) for (sha256,) in originals]
    assert references == 2 * [["client", "erased"]]


async def test_migration_marks_queued_runs_and_completes_deletions(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as db, db:
        db.executescript(DUMPS[0].read_text("utf-8"))
        db.execute("UPDATE foveate_runs SET status = 'running' WHERE run_id = 'approval'")
        db.execute("DELETE FROM foveate_entries WHERE run_id = 'approval' AND seq > 1")
        key = "WHERE run_id = 'finished' AND seq = 1"
        [(started,)] = db.execute(f"SELECT entry FROM foveate_entries {key}")
        started = json.dumps(json.loads(started) | {"runs": ["deleted"]}).encode()
        db.execute(f"UPDATE foveate_entries SET entry = ? {key}", [started])
    async with build_agent(f"sqlite:///{tmp_path}/old.db", ["Done."]) as agent:
        for queued, run_id in ((True, "approval"), (False, "crashed")):
            [run] = await agent.store.list_runs(abandoned=True, queued=queued)
            assert (run.run_id, run.queued) == (run_id, queued)
        result = await agent.run("More.", runs=["deleted", "finished"], tenant_id="acme")
        assert "run_deleted" in [notice.code for notice in result.notices]
        assert "In short." not in get_text(agent.provider.requests[-1])


async def test_stored_runs_can_be_continued(database_url):
    async with build_agent(database_url, lambda request: "Done.") as agent:
        requests = agent.provider.requests
        assert (await agent.resume("crashed")).answer == "Done."
        assert "outcome is unknown" in get_tool_results(requests[-1])[-1][1]

        assert (await agent.submit_approval("approval", True)).answer == "Done."
        assert get_tool_results(requests[-1]) == [(True, "paid")]

        [pending] = (await agent.resume("client")).pending
        await agent.submit_tool_results("client", [ToolResult("capture", pending.id)])
        assert "was deleted" in get_text(requests[-1])
        assert [part.data for part in get_media(requests[-1])] == [
            await agent.blobs.read(get_media(requests[-1])[0].id)
        ]
        with pytest.raises(InvalidMediaError) as raised:
            await agent.run((await agent.resume("erased")).messages[0].media[0])
        assert raised.value.reason == "purged"
        await agent.run("More.", runs=["finished"], tenant_id="acme")
        assert "In short." in get_text(requests[-1])


async def test_stored_chain_continues_as_a_conversation(database_url):
    async with build_agent(database_url, lambda request: "Done.") as agent:
        runs = (await agent.cancel("client")).runs
        await agent.run("One.", conversation_id="c", runs=runs)
        result = await agent.run("Two.", conversation_id="c")
        assert result.runs[:-2] == ["erased", "client"]
        assert "Seen." in get_text(agent.provider.requests[-1])
        assert len((await agent.store.get_conversation("c")).turns) == 4
