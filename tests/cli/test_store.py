"""The commands that read and maintain the store."""

import asyncio
import json
import threading

import pytest

from foveate import Agent, MockLLM
from tests.support.fake_server import ScriptedReply, StalledReply
from tests.support.services import get_shared_server, postgres


def test_runs_lists_and_filters_runs(foveate):
    foveate("db", "migrate")
    assert foveate("runs").stdout == ""
    first = foveate.run_json("ask", "What is\nthe total?", "photo.jpg")
    foveate("ask", "Another tenant's", "--tenant", "acme")
    header, row = foveate("runs").stdout.splitlines()
    assert header.startswith("RUN") and row.startswith(first["run_id"][:8] + " ")
    assert row.endswith("What is the total? [photo.jpg]")
    assert [run["tenant_id"] for run in foveate.run_json("runs", "--tenant", "acme")] == ["acme"]
    assert foveate.run_json("runs", "--status", "error") == []
    foveate.expect_error("show", first["run_id"], "--tenant", "acme")


@pytest.mark.parametrize(
    "command", ["runs", "show", "ui", "gc", "purge --run a --yes", "db status", "ask -c Hi"]
)
def test_missing_database_path_is_reported_and_not_created(foveate, command):
    line = foveate.expect_error(*command.split(), "--database", "sqlite:///dta/runs.db")
    assert f"no database at {foveate.directory / 'dta' / 'runs.db'}" in line
    assert not (foveate.directory / "dta").exists()


def test_show_prints_what_the_model_received(foveate):
    foveate.set_replies(
        ScriptedReply(calls=[("look", {"id": "img_000000000000"})]), "Teal.\n  error   forged"
    )
    run_id = foveate.run_json("ask", "What colour?", "large.png")["run_id"]
    text = foveate("show", run_id[:8]).stdout
    width, height = foveate.server.requests[0].images[0].size
    order = [run_id, "4000x3000", "What colour?", f"{width}x{height}", "call ", "failed", "Teal."]
    assert sorted(order, key=text.index) == order
    assert "\n  error" not in text
    assert text.splitlines()[-1].startswith("success, 2 steps, ")
    events = [json.loads(line) for line in foveate("show", "--json").stdout.splitlines()]
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert events[-1]["type"] == "run_ended"


@pytest.mark.slow
def test_show_follows_a_running_run(foveate):
    request_received = threading.Event()
    foveate.server.replies = lambda request: request_received.set() or StalledReply()
    with foveate.start_process("ask", "Hi") as ask_process:
        assert request_received.wait(60)
        with foveate.start_process("show", "--follow") as show_process:
            while b"Hi" not in show_process.stdout.readline():
                assert show_process.poll() is None
            cancel_latest_run(foveate.database_url)
            assert show_process.stdout.read().splitlines()[-1].startswith(b"cancelled")
        assert b"ended with status cancelled" in ask_process.communicate()[1]
    assert (ask_process.returncode, show_process.returncode) == (1, 0)


def cancel_latest_run(database):
    async def cancel():
        async with Agent(MockLLM([]), database_url=database) as agent:
            await agent.cancel((await agent.store.list_runs())[0].run_id)

    asyncio.run(cancel())


def test_custom_run_id_is_never_matched_by_prefix(foveate):
    async def create_run():
        async with Agent(MockLLM(["Done."]), database_url=foveate.database_url) as agent:
            await agent.run("Hi", run_id="order-123456")

    asyncio.run(create_run())
    foveate.expect_error("purge", "--run", "order-12345", "--yes")
    assert "order-123456" in foveate("runs").stdout


def test_purge_requires_confirmation_and_leaves_a_placeholder(foveate):
    media_id = foveate.run_json("ask", "What is it?", "large.png")["notices"][0]["media_id"]
    assert "--yes" in foveate.expect_error("purge", media_id)
    foveate.expect_error("purge", media_id, "img_000000000000", "--yes")
    foveate.run_on_terminal("purge", media_id, keystrokes=b"n\n", exit_code=1)
    assert f"Purged {media_id}." in foveate.run_on_terminal(
        "purge", media_id, "--reason", "asked", keystrokes=b"y\n"
    )
    assert foveate.run_json("purge", media_id, "--yes") == {"purged": {media_id: False}}
    foveate("ask", "-c", "And now?")
    request = foveate.server.requests[-1]
    assert not request.images and f"{media_id} was deleted" in request.text


def test_purge_erases_only_the_named_tenant(foveate):
    for tenant in ("acme", "other"):
        foveate("ask", "Hi", "photo.jpg", "--tenant", tenant)
    foveate.expect_error("purge", "--yes")
    foveate.expect_error(
        "purge", "--whole-tenant", "acme", "--yes", "--database", "sqlite:///typo.db"
    )
    assert "no data for the tenant acmee" in foveate.expect_error(
        "purge", "--whole-tenant", "acmee", "--yes"
    )
    assert foveate.run_json("purge", "--whole-tenant", "acme", "--yes")["runs"] == 1
    assert foveate.run_json("runs", "--tenant", "acme") == []
    foveate("ask", "-c", "Again", "--tenant", "other")
    assert foveate.server.requests[-1].images


def test_gc_deletes_unreferenced_blobs_after_the_minimum_age(foveate):
    run_id = foveate.run_json("ask", "Hi", "photo.jpg")["run_id"]
    assert foveate.run_json("gc", "--older-than", "0s")["deleted_blobs"] == 0
    foveate("purge", "--run", run_id, "--yes")
    assert foveate("gc").stdout.startswith("Deleted 0 blobs")
    freed = foveate.run_json("gc", "--older-than", "0s")["bytes_freed"]
    assert freed >= (foveate.directory / "photo.jpg").stat().st_size
    assert "7d" in foveate.expect_error("gc", "--older-than", "soon")


def test_blobs_option_selects_an_external_blob_store(foveate):
    pytest.importorskip("obstore")
    (bucket := foveate.directory / "bucket").mkdir()
    env = {"FOVEATE_BLOB_URL": bucket.as_uri()}
    media_id = foveate.run_json("ask", "Hi", "large.png", env=env)["notices"][0]["media_id"]
    assert any(path.is_file() for path in bucket.rglob("*"))
    foveate("purge", media_id, "--yes", env=env)
    assert [path.parents[1].name for path in bucket.rglob("*") if path.is_file()] == [
        "foveate-store"
    ]
    assert "foveate db bind" in foveate.expect_error("gc", "--blobs", "other")
    foveate("db", "bind", "--blobs", "other")
    assert foveate.run_json("gc", "--blobs", "other")["failed_blobs"] == 0


def test_missing_blob_store_error_names_the_blobs_option(foveate):
    pytest.importorskip("obstore")
    (bucket := foveate.directory / "bucket").mkdir()
    foveate("ask", "Hi", "large.png", "--blobs", bucket.as_uri())
    assert "--blobs" in foveate.expect_error("ask", "-c", "Again", "--quiet")


def test_db_status_and_migrate(foveate):
    assert "db migrate" in foveate.expect_error("db", "status")
    (foveate.directory / "runs.db").touch()
    assert "db migrate" in foveate("db", "status", exit_code=1).stdout
    schema = foveate.run_json("db", "migrate")
    assert schema["found"] == schema["expected"]
    assert "current" in foveate("db", "status").stdout
    assert "Rebuilt" in foveate("db", "vacuum").stdout


@pytest.mark.slow
def test_postgres_requires_migration_before_use(foveate):
    foveate.env["FOVEATE_DATABASE_URL"] = get_shared_server(postgres).create_database()
    assert "foveate db migrate" in foveate.expect_error("ask", "Hi")
    assert foveate.run_json("db", "status", exit_code=1)["found"] == 0
    foveate("db", "migrate")
    run_id = foveate.run_json("ask", "Hi", "photo.jpg")["run_id"]
    assert run_id in foveate("show").stdout
