"""The A2A server and the `A2AAgent` tool, tested against the official SDK."""

import asyncio
import base64
import hashlib
import io
import json
import threading
import uuid
from contextlib import asynccontextmanager, contextmanager

import docx
import httpx
import PIL.ExifTags
import PIL.Image
import pytest
from a2a import types as a2a
from a2a.client import ClientConfig, create_client
from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.utils import errors
from fastapi import FastAPI, Response

from foveate import (
    PII,
    A2AAgent,
    Agent,
    FoveateError,
    MediaPolicy,
    MockLLM,
    ToolCall,
    UrlPolicy,
    attach,
)
from foveate.llm import Reply
from foveate.media import inspect_attachment
from tests.media.office_samples import save_document
from tests.media.samples import SECRET, make_pdf, make_tagged_photo
from tests.serve.helpers import (
    CHART,
    CLIENT_OPTIONS,
    PHOTO,
    PHOTO_SHA,
    authorize_by_header,
    generate_reply,
    serve_agent,
    serve_app,
)

State = a2a.TaskState
PHOTO_PART = a2a.Part(raw=PHOTO, media_type="image/jpeg", filename="photo.jpg")


@pytest.fixture(scope="module")
def server():
    options = {
        "authorize": authorize_by_header,
        "headers": {"x-tenant": "a"},
        "description": "Reads images.",
    }
    with serve_agent(a2a=True, **options) as http:
        yield http


@asynccontextmanager
async def open_sdk_client(server, tenant="a", streaming=False, **config):
    async with httpx.AsyncClient(headers={"x-tenant": tenant}, **CLIENT_OPTIONS) as http:
        yield await create_client(server.url, ClientConfig(streaming, httpx_client=http, **config))


def make_request(*parts, tenant="", **ids):
    parts = [a2a.Part(text=part) if isinstance(part, str) else part for part in parts]
    message = a2a.Message(message_id=uuid.uuid4().hex, role="ROLE_USER", parts=parts, **ids)
    return a2a.SendMessageRequest(message=message, tenant=tenant)


async def send_message(client, *parts, **ids):
    (reply,) = [event async for event in client.send_message(make_request(*parts, **ids))]
    return reply.task


def get_answer(task):
    return task.artifacts[0].parts[0].text


async def test_sdk_client_sends_image_and_continues_context(server):
    async with open_sdk_client(server) as client:
        first = await send_message(client, "What is this?", PHOTO_PART)
        assert (first.status.state, get_answer(first)) == (
            State.TASK_STATE_COMPLETED,
            "1 turns [64x48]",
        )
        assert (
            get_answer(await send_message(client, "And?", context_id=first.context_id))
            == "3 turns [64x48]"
        )
        assert (
            get_answer(await send_message(client, "So?", context_id=first.context_id))
            == "5 turns [64x48]"
        )
        assert get_answer(await send_message(client, "New.")) == "1 turns []"
        assert await client.get_task(a2a.GetTaskRequest(id=first.id)) == first
    assert server.get(f"/runs/{first.id}/media/{PHOTO_SHA}").content == PHOTO


async def test_stream_sends_text_deltas_then_complete_artifact(server):
    async with open_sdk_client(server, streaming=True) as client:
        first, *deltas, final_artifact, last = [
            e async for e in client.send_message(make_request("call chart"))
        ]
    text, file = final_artifact.artifact_update.artifact.parts
    assert first.task.status.state == State.TASK_STATE_WORKING
    assert "".join(d.artifact_update.artifact.parts[0].text for d in deltas) == text.text
    assert [d.artifact_update.append for d in (*deltas, final_artifact)] == [
        False,
        True,
        True,
        False,
    ]
    assert (file.raw, file.media_type, file.filename) == (CHART, "image/png", "chart.png")
    assert last.status_update.status.state == State.TASK_STATE_COMPLETED


def test_protocol_version_0_3_is_supported(server):
    photo = {"kind": "file", "file": {"bytes": base64.b64encode(PHOTO).decode()}}
    message = {"kind": "message", "messageId": "1", "role": "user", "parts": [photo]}
    call = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": {"message": message}}
    task = server.post("/a2a", json=call).json()["result"]
    assert task["artifacts"][0]["parts"][0]["text"] == "1 turns [64x48]"
    assert httpx.post(f"{server.url}/a2a", json=call, **CLIENT_OPTIONS).status_code == 401


async def test_message_answers_human_tool_but_not_approval(server):
    async with open_sdk_client(server) as client:
        question = await send_message(client, "call ask")
        assert question.status.state == State.TASK_STATE_INPUT_REQUIRED
        assert get_answer(await send_message(client, "blue", task_id=question.id)) == "got blue"
        approval = await send_message(client, "call pay")
        with pytest.raises(errors.UnsupportedOperationError):
            await send_message(client, "yes", task_id=approval.id)
        cancelled = await client.cancel_task(a2a.CancelTaskRequest(id=approval.id))
        assert cancelled.status.state == State.TASK_STATE_CANCELED
        with pytest.raises(errors.TaskNotCancelableError):
            await client.cancel_task(a2a.CancelTaskRequest(id=question.id))


async def test_context_continues_after_invalid_file_and_failure(server):
    async with open_sdk_client(server) as client:
        for invalid_part in (a2a.Part(raw=PHOTO[:30]), " "):
            with pytest.raises(errors.InvalidParamsError):
                await send_message(client, invalid_part, context_id="shared")
        failed = await send_message(client, "vendor down", context_id="shared")
        assert failed.status.state == State.TASK_STATE_FAILED
        assert "down" in failed.status.message.parts[0].text
        after = await send_message(client, "Again.", context_id="shared")
        assert after.status.state == State.TASK_STATE_COMPLETED


async def test_other_tenant_cannot_access_task_or_context(server):
    async with open_sdk_client(server) as client:
        completed = await send_message(client, PHOTO_PART)
        task = await send_message(client, "call ask")
    async with (
        open_sdk_client(server, "b") as client,
        open_sdk_client(server, "b", True) as streaming,
    ):
        for attempt in (
            client.get_task(a2a.GetTaskRequest(id=task.id, tenant="a")),
            client.cancel_task(a2a.CancelTaskRequest(id=task.id, tenant="a")),
            send_message(client, "blue", task_id=task.id, tenant="a"),
            anext(streaming.subscribe(a2a.SubscribeToTaskRequest(id=task.id, tenant="a"))),
        ):
            with pytest.raises(errors.TaskNotFoundError):
                await attempt
        assert (
            get_answer(await send_message(client, "?", context_id=completed.context_id))
            == "1 turns []"
        )


async def test_task_survives_restart_and_purge_removes_its_files(tmp_path):
    agent_options = {"database_url": f"sqlite:///{tmp_path}/runs.db"}
    with serve_agent(agent_options=agent_options, a2a=True) as server:
        async with (
            open_sdk_client(server) as client,
            open_sdk_client(server, polling=True) as polling,
        ):
            chart_task = await send_message(client, "call chart")
            task = await send_message(polling, "call wait")
            assert task.status.state == State.TASK_STATE_WORKING
    async with Agent(MockLLM([]), **agent_options) as agent:
        await agent.blobs.purge(get_answer(chart_task).split()[1])
    with serve_agent(agent_options=agent_options, a2a=True) as server:
        async with open_sdk_client(server, streaming=True) as client:
            events = client.subscribe(a2a.SubscribeToTaskRequest(id=task.id))
            await anext(events)
            server.release_event.set()
            final_artifact, _ = [event async for event in events]
            assert final_artifact.artifact_update.artifact.parts[0].text == "got waited"
            chart_task = await client.get_task(a2a.GetTaskRequest(id=chart_task.id))
            assert "was deleted" in chart_task.artifacts[0].parts[1].text


async def call_remote_agent(remote, arguments, message="Go.", **agent_options):
    """Run an agent that calls `remote` once, and return the tool result and the mock model."""
    model = MockLLM([ToolCall(remote.name, arguments), "done"])
    async with Agent(model, tools=[remote], **agent_options) as agent:
        result = await agent.run(message)
    return result.messages[2], model


async def test_tool_exchanges_files_and_continues_context(server):
    remote = A2AAgent("peer", url=server.url, headers={"x-tenant": "a"})
    arguments = {"task": "Look.", "attachments": [f"img_{PHOTO_SHA[:12]}"]}
    result, model = await call_remote_agent(remote, arguments, attach(PHOTO))
    payload = json.loads(result.text)
    assert (payload["answer"], model.requests[0].tools[0].description) == (
        "1 turns [64x48]",
        "Reads images.",
    )

    result, model = await call_remote_agent(
        remote, {"task": "call chart", "context_id": payload["context_id"]}
    )
    assert "64x48 90x60" in result.text
    assert [(m.width, m.height) for m in model.requests[1].turns[-1].media] == [(90, 60)]

    question = json.loads((await call_remote_agent(remote, {"task": "call ask"}))[0].text)
    assert question["state"] == "input_required"
    result, _ = await call_remote_agent(remote, {"task": "blue", "task_id": question["task_id"]})
    assert json.loads(result.text)["answer"] == "got blue"
    assert not (await call_remote_agent(remote, {"task": "vendor down"}))[0].success


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
async def test_image_metadata_is_not_sent_to_remote_agent(server, format):
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.ImageDescription] = "Taken at home"
    PIL.Image.new("RGB", (3000, 400)).save(buffer := io.BytesIO(), format, exif=exif)
    photo = buffer.getvalue()
    assert b"Taken at home" in photo
    remote = A2AAgent("peer", url=server.url, headers={"x-tenant": "a"})
    arguments = {"task": "Look.", "attachments": [f"img_{hashlib.sha256(photo).hexdigest()[:12]}"]}
    payload = json.loads((await call_remote_agent(remote, arguments, attach(photo)))[0].text)
    path = f"/runs/{payload['task_id']}"
    _, received = server.get(f"{path}/events").json()["events"][0]["entry"]["input"]["parts"]
    assert (received["width"], received["height"]) == (3000, 400) and payload["notices"]
    assert b"Taken at home" not in server.get(f"{path}/media/{received['sha256']}").content


async def read_sent_files(server, file, **agent_options):
    """Send `file` to the peer, and return the bytes of the files that it stored."""
    remote = A2AAgent("peer", url=server.url, headers={"x-tenant": "a"})
    arguments = {"task": "Look.", "attachments": [inspect_attachment(file).id]}
    result, _ = await call_remote_agent(remote, arguments, file, **agent_options)
    path = f"/runs/{json.loads(result.text)['task_id']}"
    parts = server.get(f"{path}/events").json()["events"][0]["entry"]["input"]["parts"]
    hashes = [part["sha256"] for part in parts if isinstance(part, dict)]
    return [server.get(f"{path}/media/{sha256}").content for sha256 in hashes]


@pytest.mark.parametrize("container", ["pdf", "docx"])
async def test_embedded_photo_reaches_remote_agent_without_metadata(server, container):
    (letter := docx.Document()).add_picture(io.BytesIO(photo := make_tagged_photo()))
    data = make_pdf(["Holiday"], photo) if container == "pdf" else save_document(letter)
    files = await read_sent_files(server, attach(data))
    assert files and not any(SECRET.encode() in file or file.startswith(b"PK") for file in files)


async def test_remote_agent_receives_masked_text(server):
    file = attach(b"name,email\nJane,jane@example.com\n", name="a.csv")
    files = await read_sent_files(server, file, guardrails=[PII()])
    assert files == [b"name,email\nJane,<<EMAIL_ADDRESS_1>>\n"]


async def test_cancelling_run_cancels_remote_task():
    polled = threading.Event()

    async def record_polling(http_request):
        if b"GetTask" in await http_request.body():
            polled.set()

    with serve_agent(a2a=True, authorize=record_polling) as server:
        remote = A2AAgent("peer", url=server.url)
        run_task = asyncio.create_task(call_remote_agent(remote, {"task": "call wait"}))
        assert await asyncio.to_thread(polled.wait, 120)
        run_task.cancel()
        await asyncio.wait([run_task])
        assert [run["status"] for run in server.get("/runs").json()["runs"]] == ["cancelled"]


async def test_http_error_includes_status_but_not_url(server):
    result, _ = await call_remote_agent(A2AAgent("peer", url=server.url), {"task": "hi"})
    assert not result.success
    assert "HTTP 401" in result.text and "127.0.0.1" not in result.text
    with pytest.raises(FoveateError, match="HTTP 404"):
        await A2AAgent("peer", url=f"{server.url}/nowhere").list_tools()


@contextmanager
def serve_sdk_agent(endpoint=None):
    """Serve an SDK agent that replies with a file URL. Yield its URL and the requested paths."""
    app, paths = FastAPI(), []

    class FileUrlExecutor(AgentExecutor):
        async def execute(self, context, queue):
            await queue.enqueue_event(task := new_task_from_user_message(context.message))
            updater = TaskUpdater(queue, task.id, task.context_id)
            await updater.add_artifact([a2a.Part(text="Here."), a2a.Part(url=f"{url}/photo")])
            await updater.complete()

        async def cancel(self, context, queue):
            raise errors.UnsupportedOperationError

    async def record_path(scope, receive, send):
        paths.append(scope.get("path"))
        await app(scope, receive, send)

    with serve_app(record_path) as url:
        interface = a2a.AgentInterface(
            url=endpoint or f"{url}/rpc", protocol_binding="JSONRPC", protocol_version="1.0"
        )
        card = a2a.AgentCard(name="linker", description="Links.", supported_interfaces=[interface])
        handler = DefaultRequestHandler(FileUrlExecutor(), InMemoryTaskStore(), card)
        app.routes.extend(
            [*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/rpc")]
        )
        app.get("/photo")(lambda: Response(PHOTO))
        yield url, paths


@pytest.mark.parametrize("allow_private", [False, True])
async def test_url_policy_applies_to_client_and_server(allow_private):
    with serve_sdk_agent() as (url, paths):
        urls = UrlPolicy(
            True, ["http"], [httpx.URL(url).port], allow_private_networks=allow_private
        )
        policy = MediaPolicy(urls=urls)
        result, _ = await call_remote_agent(A2AAgent("peer", url=url), {"task": "hi"}, media=policy)
        assert "Here." in result.text and url not in result.text
        assert [ref.sha256 for ref in result.media] == [PHOTO_SHA] * allow_private
        with serve_agent(agent_options={"media": policy}, a2a=True) as server:
            async with open_sdk_client(server) as client:
                if allow_private:
                    assert "64x48" in get_answer(
                        await send_message(client, a2a.Part(url=f"{url}/photo"))
                    )
                else:
                    with pytest.raises(errors.InvalidParamsError):
                        await send_message(client, a2a.Part(url=f"{url}/photo"))
    assert paths.count("/photo") == 2 * allow_private


async def test_agent_card_cannot_redirect_tool_to_other_origin():
    with serve_sdk_agent() as (other, paths), serve_sdk_agent(f"{other}/rpc") as (url, _):
        result, _ = await call_remote_agent(A2AAgent("peer", url=url), {"task": "hi"})
    assert not result.success and "scheme, host or port" in result.text
    assert "/rpc" not in paths


async def test_response_size_is_limited(server, monkeypatch):
    monkeypatch.setattr("foveate.tools.a2a.MAX_FILE_BYTES", 100)
    with pytest.raises(FoveateError, match="the limit is 100 "):
        await A2AAgent("peer", url=server.url).list_tools()


def post_raw_message(server, parts, version="1.0"):
    message = {"messageId": "m", "role": "ROLE_USER", "parts": parts}
    method = "SendMessage" if version == "1.0" else "message/send"
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"message": message}}
    return server.post("/a2a", json=body, headers={"A2A-Version": version}).json()


def test_malformed_file_part_is_rejected_and_not_logged(server, caplog):
    caplog.set_level("DEBUG", "a2a")
    encoded = base64.b64encode(PHOTO).decode()
    assert "error" in post_raw_message(server, [{"file": {"bytes": encoded}}, {"text": "What?"}])
    assert "error" in post_raw_message(server, {"raw": encoded})
    assert "error" in post_raw_message(server, {"raw": encoded}, "0.3")
    assert caplog.text and encoded[:10] not in caplog.text and encoded[-12:] not in caplog.text


def test_integers_are_preserved_and_model_refusal_rejects_task():
    model = MockLLM(lambda request: Reply(("No.",), "refusal"))
    with serve_agent(Agent(model), a2a=True) as server:
        task = post_raw_message(server, [{"data": {"order": [1234567, 2.5]}}])["result"]["task"]
    assert model.requests[0].turns[0].text == '{"order":[1234567,2.5]}'
    assert task["status"]["state"] == "TASK_STATE_REJECTED"


def test_truncated_answer_fails_task_and_retains_partial_text():
    with serve_agent(Agent(MockLLM([Reply(("It is 1,2",), "max_tokens")])), a2a=True) as server:
        task = post_raw_message(server, [{"text": "Total?"}])["result"]["task"]
    assert task["status"]["state"] == "TASK_STATE_FAILED"
    assert task["metadata"]["status"] == "incomplete"
    assert task["artifacts"][0]["parts"] == [{"text": "It is 1,2"}]


def fetch_tool_file(data, name, **agent_options):
    """Return the bytes that a peer receives for a tool's file that the answer cites."""

    def get_file():
        return attach(data, name=name)

    agent = Agent(MockLLM(generate_reply), tools=[get_file], **agent_options)
    with serve_agent(agent, a2a=True) as server:
        task = post_raw_message(server, [{"text": "call get_file"}])["result"]["task"]
    [file_part] = [part for part in task["artifacts"][0]["parts"] if "raw" in part]
    return base64.b64decode(file_part["raw"])


@pytest.mark.parametrize("container", ["jpg", "pdf"])
def test_server_returns_files_without_metadata(container):
    photo = make_tagged_photo()
    original = make_pdf(["A photo"], photo) if container == "pdf" else photo
    received = fetch_tool_file(original, f"photo.{container}")
    assert received[:3] == original[:3]
    assert b"Exif" in original and b"Exif" not in received


def test_server_returns_masked_text_files():
    received = fetch_tool_file(b"name,email\nAda,ada@example.com\n", "a.csv", guardrails=[PII()])
    assert b"Ada," in received and b"ada@example.com" not in received


async def test_context_is_a_conversation_that_includes_earlier_and_parallel_tasks(server):
    filters = {"metadata": {"a2a_context_id": "old"}, "tenant_id": "a"}
    await server.agent.run("Stored.", **filters)
    async with open_sdk_client(server) as client:
        answers = [get_answer(await send_message(client, "Hi", context_id="old")) for _ in range(2)]
        conversations = await server.agent.store.list_conversations(**filters)
        await send_message(client, "call pay", context_id="old")
        answers.append(get_answer(await send_message(client, "Hi", context_id="old")))
    assert answers == ["3 turns []", "5 turns []", "7 turns []"]
    assert len(conversations) == 1
