import asyncio
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from foveate import (
    BlobNotFoundError,
    File,
    InMemoryBlobStore,
    InvalidMediaError,
    MediaPolicy,
    RunBusyError,
    RunNotFoundError,
    RunStore,
    StoreError,
    ToolOutput,
    look,
    tool,
)
from foveate.store import GcResult, blob_writer
from foveate.store.blob_stores import MARKER_SCOPE
from tests.store.common import (
    NO_GRACE_PERIOD,
    BlockingTool,
    contains_fragment,
    dump_storage,
    execute_sql,
    make_rotated_photo,
    on_backends,
    on_blob_stores,
    on_databases,
    on_durable_backends,
    read_referenced_blobs,
)
from tests.support import ROOT
from tests.support.fixtures import (
    get_media,
    get_text,
    get_tool_results,
    make_call,
    make_image,
    make_png,
)


async def test_deleting_run_frees_only_its_unshared_blobs(make_agent, backend):
    agent, first_photo, second_photo = make_agent(), make_rotated_photo(1), make_rotated_photo(2)
    exclusive_ref, shared_ref = (
        (await agent.run(["A", first_photo, second_photo], run_id="a")).messages[0].media
    )
    await agent.run(["B", second_photo], run_id="b")
    blobs_of_a, blobs_of_b = (
        await read_referenced_blobs(agent.store, "a"),
        await read_referenced_blobs(agent.store, "b"),
    )
    assert await agent.blobs.collect_garbage(older_than=NO_GRACE_PERIOD) == GcResult(0, 0)
    await agent.store.delete_run("a")
    assert await agent.blobs.collect_garbage() == GcResult(0, 0)
    freed = sum(map(len, blobs_of_a.values())) - sum(map(len, blobs_of_b.values()))
    assert await agent.blobs.collect_garbage(older_than=NO_GRACE_PERIOD) == GcResult(2, freed)
    with pytest.raises(BlobNotFoundError):
        await agent.blobs.info(exclusive_ref)
    assert await read_referenced_blobs(agent.store, "b") == blobs_of_b
    assert await agent.blobs.references(shared_ref) == ["b"]
    if backend.url:
        dump = dump_storage(backend)
        assert {
            name for name, data in blobs_of_a.items() if contains_fragment(dump, data)
        } == blobs_of_b.keys()
    await agent.run(
        ["Unlike a purge, collection allows attaching it again.", first_photo], run_id="c"
    )
    assert first_photo.data in (await read_referenced_blobs(agent.store, "c")).values()


@on_databases
async def test_grace_period_starts_when_last_run_is_deleted(make_agent, backend):
    agent = make_agent()
    await agent.run([make_image(n) for n in range(3)], run_id="r")
    execute_sql(backend, "UPDATE foveate_roots SET used_at = used_at - 1000000")
    await agent.store.delete_run("r")
    assert (await agent.blobs.collect_garbage()).deleted_blobs == 0
    execute_sql(backend, "UPDATE foveate_roots SET used_at = used_at - 1000000")
    assert (await agent.blobs.collect_garbage(limit=2)).deleted_blobs == 2
    assert (await agent.blobs.collect_garbage()).deleted_blobs == 1
    with pytest.raises(ValueError, match="negative"):
        await agent.blobs.collect_garbage(older_than=timedelta(hours=-1))


async def test_deleting_run_erases_its_text_and_subagent_runs(make_agent, backend):
    secret = "The combination is 7391-zebra-5062."
    child = make_agent([secret], name="child").as_tool()
    agent = make_agent([make_call("child", task="Go."), secret, "ok"], tools=[child])
    await agent.run("Hi", run_id="r")
    await agent.run("Hi", run_id="other")
    assert not backend.url or contains_fragment(dump_storage(backend), secret.encode())
    await agent.store.delete_run("r")
    assert [run.run_id for run in await agent.store.list_runs()] == ["other"]
    assert not backend.url or not contains_fragment(dump_storage(backend), secret.encode())
    with pytest.raises(RunNotFoundError):
        await agent.store.delete_run("r")


async def test_deleting_live_run_stops_it_and_leaves_no_data(make_agent, backend):
    @tool()
    async def shoot() -> ToolOutput:
        await agent.store.delete_run("r")
        return ToolOutput("Here.", parts=[make_image()])

    agent = make_agent([make_call("shoot")], tools=[shoot])
    with pytest.raises(RunBusyError):
        await agent.run("Hi", run_id="r")
    assert (await agent.store.count_runs(), backend.read_objects()) == (0, {})


async def test_purge_leaves_tombstone_and_rejects_reattachment(make_agent):
    def choose_reply(request):
        return make_call("look", id=ref.id) if request.turns[-1].text == "Look." else "ok"

    agent = make_agent(choose_reply, tools=[look])
    [ref] = (await agent.run(["Hi", make_image()], run_id="r")).messages[0].media
    assert await agent.blobs.purge(ref.id, reason="ticket 12")
    assert not await agent.blobs.purge(ref, reason="again")
    info = await agent.store.media_info("r", ref.sha256)
    assert (info.state, info.reason) == ("purged", "ticket 12")
    await agent.run("Look.", runs=["r"])
    [(success, text)] = get_tool_results(request := agent.provider.requests[-1])
    assert not success and "was deleted" in text and not get_media(request)
    await agent.store.delete_run("r")
    await agent.blobs.collect_garbage(older_than=NO_GRACE_PERIOD)
    for attachment in (make_image(), ref):
        with pytest.raises(InvalidMediaError) as raised:
            await agent.run(["Hi", attachment])
        assert raised.value.reason == "purged"
    with pytest.raises(BlobNotFoundError):
        await agent.blobs.read(ref)
    assert (await agent.run(["Hi", make_image()], tenant_id="other")).answer == "ok"


@on_durable_backends
async def test_purge_removes_original_and_derived_bytes_from_storage(make_agent, backend):
    caption, secret = "A passport, number X4471-9920-QZ.", "Quartz jumbo vex, 8812 fjord glyph."
    page = File.from_bytes(f"<!doctype html><html><p>{secret}</p></html>".encode(), name="p.html")
    first = await make_agent().run(
        ["Hi", make_rotated_photo(), page, make_image(noise=9000)], run_id="r"
    )
    photo, document, unrelated = first.messages[0].media
    cropper = make_agent(
        [make_call("look", id=photo.id, region=[0, 0, 0.9, 0.9]), "ok"], tools=[look]
    )
    await cropper.run("Closer.", runs=["r"], run_id="crop")
    policy = MediaPolicy(
        capability_overrides={"mock": "no"},
        on_unsupported=lambda request: caption if request.ref == photo else "Static.",
    )
    await make_agent(media=policy).run("Blind.", runs=["r"], run_id="blind")
    store, blobs_to_erase = make_agent().store, {}
    for run_id in ("r", "crop", "blind"):
        for name, data in (await read_referenced_blobs(store, run_id)).items():
            if (await store.media_info(run_id, name)).original_sha256 != unrelated.sha256:
                blobs_to_erase[name] = data
    # The blobs are two originals, a rotated rendition, a crop, a caption and extracted text.
    assert len(blobs_to_erase) == 6
    needles, before = (
        [*blobs_to_erase.values(), caption.encode(), secret.encode()],
        dump_storage(backend),
    )
    assert all(contains_fragment(before, needle) for needle in needles)
    assert await store.blobs.purge(photo) and await store.blobs.purge(document)
    after = dump_storage(backend)
    assert not any(contains_fragment(after, needle) for needle in needles)
    assert contains_fragment(after, make_png(noise=9000))


@pytest.mark.slow
@on_durable_backends
async def test_live_run_applies_purge_from_another_process(make_agent, backend):
    blocker = BlockingTool()
    agent = make_agent([make_call("wait"), "ok", "ok"], tools=[blocker.tool])
    task = asyncio.create_task(agent.run(["Hi", make_rotated_photo()], run_id="r"))
    await blocker.entered.wait()
    [sent] = get_media(agent.provider.requests[0])
    source = (
        "import asyncio, sys, foveate\n"
        "from tests.support.services import Backend\n"
        "asyncio.run(foveate.RunStore(**Backend.from_environment().settings).blobs.purge(sys.argv[1]))"
    )
    command = [sys.executable, "-c", source, sent.id]
    subprocess.run(command, env=backend.environment, cwd=ROOT, check=True)
    blocker.released.set()
    await task
    await agent.run("And in the next turn?", runs=["r"])
    for request in agent.provider.requests[1:]:
        assert not get_media(request) and "was deleted" in get_text(request)


async def test_erase_tenant_removes_all_of_its_data(make_agent, backend):
    agent, tenant = make_agent(), "tenant-Zq81-xylophone"
    for tenant_id, seed in ((tenant, 1), (None, 2)):
        first = await agent.run(
            [make_rotated_photo(seed), make_image()], tenant_id=tenant_id, run_id="r"
        )
    await agent.blobs.purge(first.messages[0].media[1], tenant_id=tenant)
    await agent.run("More.", runs=["r"], tenant_id=tenant, run_id="later")
    await agent.store.delete_run("later", tenant_id=tenant)
    await agent.store.erase_tenant(tenant)
    assert [run.tenant_id for run in await agent.store.list_runs(all_tenants=True)] == [None]
    assert len(await read_referenced_blobs(agent.store, "r")) == 3
    if backend.url:
        assert tenant.encode() not in (dump := dump_storage(backend))
        assert not contains_fragment(dump, make_rotated_photo(1).data) and contains_fragment(
            dump, make_rotated_photo(2).data
        )


@on_blob_stores
async def test_purge_without_blob_store_raises_and_collection_completes_it(make_agent, backend):
    [ref] = (await make_agent().run([make_rotated_photo()])).messages[0].media
    async with RunStore(backend.url) as without_blobs:
        with pytest.raises(StoreError, match="same blob_store"):
            await without_blobs.blobs.purge(ref)
    assert len(backend.read_objects()) == 2
    await make_agent().blobs.collect_garbage()
    assert backend.read_objects() == {}
    assert execute_sql(backend, "SELECT * FROM foveate_trash") == []


@on_blob_stores
@pytest.mark.parametrize("has_marker", [True, False], ids=["bound", "version1"])
async def test_wrong_bucket_is_rejected_and_changes_nothing(make_agent, backend, has_marker):
    [ref] = (await make_agent().run([make_rotated_photo()], run_id="r")).messages[0].media
    await make_agent().store.delete_run("r")
    if not has_marker:
        execute_sql(backend, "UPDATE foveate_store SET blob_store_marker = NULL")
    wrong = make_agent(blob_store=InMemoryBlobStore())
    for start_operation in 2 * [
        lambda: wrong.blobs.purge(ref),
        lambda: wrong.blobs.collect_garbage(older_than=NO_GRACE_PERIOD),
        lambda: wrong.store.erase_tenant(None),
        lambda: wrong.blobs.read(ref),
        lambda: wrong.run([make_image()]),
        wrong.store.check_health,
    ]:
        with pytest.raises(StoreError, match="not in this blob store"):
            await start_operation()
    assert len(backend.read_objects()) == 2
    await make_agent().store.check_health()
    assert await make_agent().blobs.purge(ref)
    assert backend.read_objects() == {}

    await wrong.store.bind_blob_store()
    assert (await wrong.run([make_image()])).answer == "ok"


@on_backends("sqlite+directory")
async def test_collection_continues_past_undeletable_object(make_agent, backend):
    agent = make_agent()
    refs = (await agent.run([make_image(n) for n in range(3)], run_id="r")).messages[0].media
    await agent.store.delete_run("r")
    [stuck] = [Path(name) for name in backend.read_objects() if refs[0].sha256 in name]
    stuck.unlink(), stuck.mkdir()  # Not even root can unlink a directory.
    result = await agent.blobs.collect_garbage(older_than=NO_GRACE_PERIOD)
    assert result == GcResult(2, refs[1].size + refs[2].size, failed_blobs=1)
    with pytest.raises(StoreError, match="erasure is incomplete"):
        await agent.blobs.purge(refs[0])
    stuck.rmdir()
    assert (await agent.blobs.collect_garbage()).failed_blobs == 0
    assert execute_sql(backend, "SELECT * FROM foveate_trash") == []


@on_blob_stores
async def test_purge_that_races_collection_succeeds(make_agent, backend):
    agent, collector = make_agent(), make_agent()
    refs = (await agent.run([make_image(n) for n in range(6)], run_id="r")).messages[0].media
    await agent.store.delete_run("r")
    await asyncio.gather(
        collector.blobs.collect_garbage(older_than=NO_GRACE_PERIOD),
        *(agent.blobs.purge(ref) for ref in refs[1:]),
    )
    assert not await agent.blobs.purge(refs[0])
    assert {(await agent.blobs.info(ref)).state for ref in refs} == {"purged"}
    assert backend.read_objects() == {}


async def test_purge_with_wrong_tenant_raises_and_leaves_no_tombstone(make_agent):
    agent = make_agent()
    [ref] = (await agent.run([make_image()], tenant_id="acme")).messages[0].media
    for operation in (agent.blobs.purge, agent.blobs.info):
        with pytest.raises(BlobNotFoundError):
            await operation(ref)
    assert (await agent.blobs.info(ref, tenant_id="acme")).state == "live"


async def test_blob_records_ingest_hook_version(make_agent):
    policy = MediaPolicy(ingest_hook=lambda request: make_png(7), ingest_hook_version="blur-2")
    agent = make_agent(media=policy)
    [ref] = (await agent.run([make_image()])).messages[0].media
    await agent.run([ref])
    assert (await agent.blobs.info(ref)).ingest_hook_version == "blur-2"
    [plain] = (await (agent := make_agent()).run([make_image()])).messages[0].media
    assert (await agent.blobs.info(plain)).ingest_hook_version is None


@on_databases
@pytest.mark.parametrize("timing", ["before", "after"])
@pytest.mark.parametrize("erasure", ["purge", "erase_tenant", "collect"])
async def test_erasure_during_upload_leaves_store_consistent(
    make_agent, backend, monkeypatch, erasure, timing
):
    """No object is orphaned, and no entry references an object that was deleted."""
    monkeypatch.setattr(
        blob_writer, "_UPLOAD_TIMEOUT_SECONDS", -1 if erasure == "collect" else 3600
    )

    class ErasingBlobStore(InMemoryBlobStore):
        has_put = False

        async def put(self, key, data, *, media_type):
            if key.tenant_scope == MARKER_SCOPE:
                await super().put(key, data, media_type=media_type)
                return
            first, self.has_put = not self.has_put, True
            if not first or timing == "after":
                self.objects[key] = data
            if first:
                await erasures[erasure](key)
            if first and timing == "before":
                self.objects[key] = data

    agent = make_agent(blob_store=(objects := ErasingBlobStore()))
    erasures = {
        "purge": lambda key: agent.blobs.purge(key.sha256),
        "erase_tenant": lambda key: agent.store.erase_tenant(None),
        "collect": lambda key: agent.blobs.collect_garbage(),
    }
    await agent.run(["Hi", make_image()], run_id="r")
    if erasure == "purge":
        assert not objects.objects and not get_media(agent.provider.requests[0])
    else:
        assert list((await read_referenced_blobs(agent.store, "r")).values()) == [make_png()]
        assert list(objects.objects.values()) == [make_png()]
    assert execute_sql(backend, "SELECT * FROM foveate_trash") == []


async def test_concurrent_collection_never_deletes_blob_in_use(make_agent, backend):
    """Runs repeatedly reference and release the same photos while collectors run in a loop."""

    @tool()
    def shoot(n: int) -> ToolOutput:
        return ToolOutput("Here.", parts=[make_rotated_photo(n)])

    def choose_reply(request):
        return (
            "ok"
            if get_tool_results(request)
            else make_call("shoot", n=int(request.turns[0].text[0]))
        )

    agent, collected = make_agent(choose_reply, tools=[shoot]), []

    async def collect_until_done(blobs):
        while not rounds_task.done():
            collected.append(
                (await blobs.collect_garbage(older_than=NO_GRACE_PERIOD)).deleted_blobs
            )

    async def run_and_delete(n, turn):
        result = await agent.run(
            [str(n % 2), make_rotated_photo(2), make_rotated_photo(3 + turn // 2)]
        )
        assert not {notice.code for notice in result.notices} & {"missing", "unusable"}
        for message in result.messages:
            for ref in message.media:
                await agent.store.read_media(result.run_id, ref.sha256)
        await agent.store.delete_run(result.run_id)

    async def run_rounds():
        """Each round starts with no stored run, so every photo that it uses is collectable."""
        for turn in range(400):
            await asyncio.gather(*(run_and_delete(n, turn % 8) for n in range(3)))
            # A collection can take as long as eight rounds, so continue until one has overlapped.
            if turn >= 7 and any(collected):
                break

    rounds_task = asyncio.create_task(run_rounds())
    stores = [make_agent(), make_agent()] if backend.url else [agent]
    await asyncio.gather(rounds_task, *(collect_until_done(other.blobs) for other in stores))
    assert sum(collected) > 0
    assert all(len(get_media(r)) == 2 + len(get_tool_results(r)) for r in agent.provider.requests)
    await agent.blobs.collect_garbage(older_than=NO_GRACE_PERIOD)
    assert backend.read_objects() == {}


async def test_run_does_not_reuse_collectable_renditions(make_agent):
    agent = make_agent()
    await agent.run(["Hi", make_rotated_photo()], run_id="old")
    await agent.run("This puts the rendition in the cache.", runs=["old"], run_id="older")
    await agent.store.delete_run("old")
    await agent.store.delete_run("older")
    create = agent.store.journal.create_run

    async def collect_then_create(*arguments, **options):
        assert (await agent.blobs.collect_garbage(older_than=NO_GRACE_PERIOD)).deleted_blobs == 2
        return await create(*arguments, **options)

    agent.store.journal.create_run = collect_then_create
    await agent.run(["Hi", make_rotated_photo()], run_id="new")
    assert len(await read_referenced_blobs(agent.store, "new")) == 2
