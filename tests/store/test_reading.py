import asyncio
import hashlib
from datetime import UTC, datetime

import pytest

from foveate import (
    BlobIntegrityError,
    BlobKey,
    BlobNotFoundError,
    InMemoryBlobStore,
    RunNotFoundError,
    tool,
)
from tests.store.common import (
    BlockingTool,
    capture,
    dump_storage,
    execute_sql,
    make_rotated_photo,
    on_backends,
    on_durable_backends,
    read_referenced_blobs,
)
from tests.support.fixtures import (
    get_media,
    get_text,
    get_tool_results,
    make_call,
    make_image,
    make_png,
)


async def list_run_ids(store, **filters):
    run_ids = [run.run_id for run in await store.list_runs(**filters)]
    assert await store.count_runs(**filters) == len(run_ids)
    return run_ids


async def test_runs_are_listed_newest_first_and_filtered(make_agent):
    child = make_agent(name="child").as_tool()
    script = ["ok", make_call("capture"), make_call("child", task="Go."), "ok", "ok"]
    agent = make_agent(script, name="parent", tools=[capture, child])
    store = agent.store
    await agent.run("1", run_id="a", metadata={"user": 7, "where": {"x": 1, "y": "%"}})
    await agent.run("2", run_id="b", metadata={"user": 77})
    await agent.run("3", run_id="c")
    await agent.run("4", run_id="d", tenant_id="acme", metadata={"user": 7})
    await agent.create_run("5", run_id="e")
    [child_id] = await list_run_ids(store, parent_run_id="c")
    assert await list_run_ids(store) == ["e", child_id, "c", "b", "a"]
    assert await list_run_ids(store, all_tenants=True) == ["e", "d", child_id, "c", "b", "a"]
    assert await list_run_ids(store, tenant_id="acme") == ["d"]
    assert await list_run_ids(store, status="waiting_client_tool") == ["b"]
    assert await list_run_ids(store, agent="child") == [child_id]
    assert await list_run_ids(store, abandoned=True) == ["e"]
    assert await list_run_ids(store, metadata={"user": 7}) == ["a"]
    assert await list_run_ids(store, metadata={"where": {"y": "%", "x": 1}, "user": 7}) == ["a"]
    assert await list_run_ids(store, metadata={"user": "7"}) == []
    assert await list_run_ids(store, agent="x' OR ''='\0", metadata={"\ud83d": "\0"}) == []
    b = await store.get_run("b")
    assert (b.agent, b.metadata, b.tenant_id, b.abandoned) == ("parent", {"user": 77}, None, False)
    assert await list_run_ids(store, started_before=b.started_at) == ["a"]
    assert await list_run_ids(store, started_after=b.started_at, status="success") == [
        child_id,
        "c",
    ]
    assert await list_run_ids(store, started_before=datetime(2000, 1, 1, tzinfo=UTC)) == []
    assert [run.run_id for run in await store.list_runs(limit=2, offset=2)] == ["c", "b"]
    assert await store.list_runs(offset=10**30) == []
    with pytest.raises(TypeError, match="Unknown filter: tenant"):
        await store.list_runs(tenant="acme")
    with pytest.raises(ValueError, match="not a valid RunStatus"):
        await store.list_runs(status="done")


async def test_stored_events_match_streamed_events_from_any_offset(make_agent):
    blocker = BlockingTool()
    agent = make_agent([make_call("wait"), "ok"], tools=[blocker.tool])

    async def collect_stored_events(events):
        return [event async for event in events if event.seq]

    live = asyncio.create_task(
        collect_stored_events(agent.stream(["Hi", make_image()], run_id="r"))
    )
    await blocker.entered.wait()
    follower = agent.store.follow_events("r", after=1)
    second = await anext(follower)
    blocker.released.set()
    followed, stored = (
        [second, *await collect_stored_events(follower)],
        await agent.store.read_events("r"),
    )
    assert await live == stored
    assert [event.seq for event in stored] == list(range(1, len(stored) + 1))
    assert (followed, stored[-1].type) == (stored[1:], "run_ended")
    assert await agent.store.read_events("r", after=2, limit=2) == stored[2:4]
    assert await collect_stored_events(agent.store.follow_events("r", after=10**30)) == []


async def test_following_abandoned_run_ends_with_interruption(make_agent):
    agent = make_agent()
    events = [e.type async for e in agent.store.follow_events(await agent.create_run("Hi"))]
    assert events == ["run_started", "run_interrupted"]


async def test_read_media_returns_only_blobs_of_that_run(make_agent):
    agent, photo = make_agent(), make_rotated_photo()
    [ref] = (await agent.run(["Hi", photo], run_id="r")).messages[0].media
    await agent.run(["Hi", make_image()], run_id="other")
    [sent] = get_media(agent.provider.requests[0])
    blobs = await read_referenced_blobs(agent.store, "r")
    assert blobs.keys() == {ref.sha256, sent.sha256} and len(blobs) == 2
    assert all(hashlib.sha256(data).hexdigest() == name for name, data in blobs.items())
    assert (await agent.store.media_info("r", sent.sha256)).original_sha256 == ref.sha256
    for name in (ref, ref.id, ref.sha256.upper()):
        assert await agent.blobs.read(name) == photo.data
    assert await agent.blobs.references(ref) == ["r"]
    for name in (*blobs, "../\0"):
        with pytest.raises(BlobNotFoundError):
            await agent.store.read_media("other", name)
    for name in ("img_000000000000", "photo.jpg", "0" * 64):
        with pytest.raises(BlobNotFoundError):
            await agent.blobs.read(name)


@pytest.mark.parametrize(("owner", "other_tenant"), [("a", "A"), ("a", None), (None, "None")])
async def test_tenants_are_isolated(make_agent, owner, other_tenant):
    agent = make_agent()
    store, blobs = agent.store, agent.blobs
    [ref] = (await agent.run(["Hi", make_image()], run_id="r", tenant_id=owner)).messages[0].media
    for method in (store.get_run, store.read_events, store.delete_run, agent.resume, agent.cancel):
        with pytest.raises(RunNotFoundError):
            await method("r", tenant_id=other_tenant)
    with pytest.raises(RunNotFoundError):
        await agent.run("Hi", runs=["r"], tenant_id=other_tenant)
    with pytest.raises(BlobNotFoundError):
        await agent.run(["Hi", ref], tenant_id=other_tenant)
    await agent.run("The same id.", run_id="r", tenant_id=other_tenant)
    with pytest.raises(BlobNotFoundError):
        await store.read_media("r", ref.sha256, tenant_id=other_tenant)
    assert await blobs.references(ref, tenant_id=other_tenant) == []
    with pytest.raises(BlobNotFoundError, match="nothing was purged"):
        await blobs.purge(ref, tenant_id=other_tenant)
    await store.erase_tenant(other_tenant)
    assert await store.read_media("r", ref.sha256, tenant_id=owner) == make_png()
    with pytest.raises(ValueError, match="tenant_id"):
        await store.list_runs(tenant_id="")


@on_durable_backends
async def test_corrupt_blob_is_never_sent_and_reattaching_repairs_it(make_agent, backend):
    [ref] = (await make_agent().run(["Hi", make_image()], run_id="r")).messages[0].media
    agent, corrupt_data = make_agent(), make_png()[:-1] + b"!"
    if objects := backend.settings["blob_store"]:
        [(generation,)] = execute_sql(backend, "SELECT generation FROM foveate_blobs")
        await objects.put(
            BlobKey.from_tenant("", ref.sha256, generation), corrupt_data, media_type=""
        )
    else:
        execute_sql(backend, "UPDATE foveate_blobs SET data = ?", corrupt_data)
    with pytest.raises(BlobIntegrityError):
        await agent.store.read_media("r", ref.sha256)
    await agent.run("And now?", runs=["r"])
    assert not get_media(request := agent.provider.requests[0]) and ref.id in get_text(request)
    await agent.run(["Here it is again.", make_image()])
    assert await make_agent().store.read_media("r", ref.sha256) == make_png()
    assert corrupt_data not in backend.read_objects().values()


@on_backends("sqlite")
async def test_falsy_blob_store_is_still_used(make_agent):
    class SizedBlobStore(InMemoryBlobStore):
        def __len__(self):
            return len(self.objects)

    await make_agent(blob_store=(objects := SizedBlobStore())).run(["Hi", make_image()])
    assert list(objects.objects.values()) == [make_png()]


@on_durable_backends
async def test_image_attached_in_20_turns_is_stored_once(make_agent, backend):
    agent, runs, image = make_agent(), [], make_image(size=(1000, 800), noise=2_000_000)
    for _ in range(20):
        runs.append((await agent.run(["Again.", image], runs=runs[-1:])).run_id)
    assert execute_sql(backend, "SELECT size FROM foveate_blobs") == [(len(image.data),)]
    assert execute_sql(backend, "SELECT max(length(entry)) FROM foveate_entries")[0][0] < 1000
    await agent.aclose()
    encoding_factor = 2 if backend.kind == "postgres" else 1
    assert 1 < len(dump_storage(backend)) / len(image.data) / encoding_factor < 1.5
    # Listing runs and reading events must not query the blob table.
    execute_sql(backend, "DROP TABLE foveate_blobs")
    assert len(await agent.store.list_runs()) == 20
    assert (await agent.store.read_events(runs[-1]))[0].entry.input.media


async def test_nul_character_survives_resume(make_agent):
    @tool()
    def dump() -> str:
        return "a\0b"

    agent = make_agent([make_call("dump"), "o\0k", "ok"], tools=[dump], name="n\0")
    await agent.create_run("q\0", run_id="r", metadata={"k\0": "v\0"})
    await agent.resume("r")
    assert (await agent.resume("r")).answer == "o\0k"
    await agent.run("Next.", runs=["r"])
    assert get_tool_results(agent.provider.requests[-1]) == [(True, "a\0b")]
    [run] = await agent.store.list_runs(metadata={"k\0": "v\0"})
    assert run.metadata == {"k\0": "v\0"}
    with pytest.raises(RunNotFoundError):
        await agent.resume("r\0")
