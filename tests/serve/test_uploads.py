"""Admission control for request bodies."""

import asyncio
import gc
import threading

import httpx
import pytest

from foveate import File
from foveate.concurrency.admission import QueueFullError
from foveate.media.worker_pool import WorkerPool
from foveate.serve import make_app, uploads
from tests.media.samples import make_pdf
from tests.serve.helpers import PHOTO, authorize_by_header, make_agent, serve_agent, wait_until

BODY = b'{"input": "hi"}'.ljust(2**20)


class Upload:
    """A request whose body is withheld until `release` is set."""

    def __init__(self, http, tenant="a", path="/runs", chunked=False):
        self.is_read, self.release = asyncio.Event(), asyncio.Event()
        headers = {"x-tenant": tenant} | ({} if chunked else {"content-length": str(len(BODY))})
        self.response = asyncio.create_task(http.post(path, content=self, headers=headers))

    async def __aiter__(self):
        self.is_read.set()
        await self.release.wait()
        yield BODY


@pytest.fixture
async def http():
    async def authorize(request):
        return authorize_by_header(request)

    async with make_agent() as agent:
        app = make_app(agent, authorize=authorize, a2a=True, max_upload_bytes=2 * len(BODY))
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
            yield client


@pytest.mark.parametrize("options", [{}, {"chunked": True}, {"path": "/a2a"}])
async def test_excess_uploads_wait_unread_and_full_queue_returns_503(http, monkeypatch, options):
    monkeypatch.setattr(uploads, "_MAX_WAITING_PER_TENANT", 1)
    active = Upload(http)
    await active.is_read.wait()
    excess = [Upload(http, **options) for _ in range(2)]
    [done], _ = await asyncio.wait([u.response for u in excess], return_when="FIRST_COMPLETED")
    assert (done.result().status_code, done.result().json()["error"]) == (503, "QueueFullError")
    assert 1 <= int(done.result().headers["retry-after"]) <= 5

    # Neither a small request nor another tenant's upload waits.
    small = await http.post("/runs", json={"input": "hi"}, headers={"x-tenant": "a"})
    other_tenant = await http.post("/runs", content=BODY, headers={"x-tenant": "b"})
    assert (small.status_code, other_tenant.status_code) == (200, 200)
    assert not any(upload.is_read.is_set() for upload in excess)

    for upload in (active, *excess):
        upload.release.set()
    responses = [await upload.response for upload in (active, *excess)]
    assert sorted(response.status_code for response in responses) == [200, 200, 503]


async def test_stalled_upload_gets_408_and_releases_its_reservation(http, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(uploads, "_INITIAL_READ_SECONDS", 0.01)
        assert (await Upload(http).response).status_code == 408
    assert (await http.post("/runs", content=BODY, headers={"x-tenant": "a"})).status_code == 200


async def test_full_worker_queue_returns_503(http, monkeypatch):
    async def reject_call(*arguments, **options):
        raise QueueFullError("The queue is full.")

    monkeypatch.setattr(WorkerPool, "run_function", reject_call)
    files = {"file": make_pdf(["Text"])}
    response = await http.post("/runs", files=files, headers={"x-tenant": "a"})
    assert response.status_code == 503 and "retry-after" in response.headers


def test_executing_run_retains_neither_its_upload_nor_its_reservation():
    form = [("text", (None, "call wait now")), ("file", ("retained.jpg", PHOTO + bytes(2**20)))]
    with serve_agent(max_upload_bytes=2**20) as http:
        thread = threading.Thread(target=http.post, args=["/runs"], kwargs={"files": form})
        thread.start()
        try:
            wait_until(lambda: http.get("/runs?status=running").json()["total"], 30)
            assert http.post("/runs", content=BODY).status_code == 200
            gc.collect()
            names = [file.name for file in gc.get_objects() if type(file) is File]
            assert "retained.jpg" not in names
        finally:
            http.release_event.set()
            thread.join()
