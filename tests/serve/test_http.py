"""The HTTP API, tested through a real server."""

import asyncio
import base64
import hashlib
import io
import json
import re
import socket
import subprocess
import sys
from urllib.parse import quote

import httpx
import pypdf
import pytest
from fastapi import FastAPI, Response
from pydantic import BaseModel

import foveate
from foveate import Agent, MediaPolicy, MockLLM, ProviderError, RunStore, UrlPolicy
from foveate.llm import Reply
from foveate.serve import make_app
from tests.media.samples import make_pdf
from tests.serve.helpers import (
    CLIENT_OPTIONS,
    PHOTO,
    PHOTO_SHA,
    authorize_by_header,
    make_agent,
    parse_sse,
    serve_agent,
    serve_app,
    wait_until,
)
from tests.support import find_program
from tests.support.fake_server import FakeServer

PHOTO_PART = {"data": base64.b64encode(PHOTO).decode(), "name": "photo.jpg"}


@pytest.fixture(scope="module")
def http():
    with serve_agent(
        authorize=authorize_by_header, headers={"x-tenant": "a"}, max_body_bytes=100_000
    ) as client:
        yield client


@pytest.fixture(scope="module")
def local_http():
    """A client of a server that has neither `token` nor `authorize`."""
    with serve_agent(a2a=True) as client:
        yield client


def start_run(http, content, mode="wait", **fields):
    return http.post("/runs", params={"mode": mode}, json={"input": content, **fields})


def get_status(http, run_id):
    return http.get(f"/runs/{run_id}").json()["status"]


def test_curl_upload_returns_answer(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(PHOTO)
    with FakeServer(["A teal wall."]) as fake_server:
        provider = foveate.llm.AnthropicProvider(
            "claude-sonnet-4-6", api_key="key", base_url=fake_server.url
        )
        with serve_agent(Agent(provider), token="s3cret") as http:
            command = [find_program("curl"), "-sS", "--noproxy", "*", f"{http.url}/runs"]
            command += ["-H", "Authorization: Bearer s3cret"]
            command += ["-F", "text=What is this?", "-F", "file=@photo.jpg"]
            result = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert (result["status"], result["answer"]) == ("success", "A teal wall.")
    assert result["cost_usd"] > 0
    assert [image.size for image in fake_server.requests[0].images] == [(64, 48)]


def test_runs_and_history_continue_conversation(http):
    first = start_run(http, ["Look.", PHOTO_PART]).json()
    assert start_run(http, "Again.", runs=[first["run_id"]]).json()["answer"] == "3 turns [64x48]"
    history = [{"role": "user", "content": [PHOTO_PART]}, {"role": "assistant", "content": "Hm."}]
    assert start_run(http, "Again.", history=history).json()["answer"] == "3 turns [64x48]"


def test_form_preserves_field_order_and_accepts_options(http):
    form = [
        ("text", (None, "before")),
        ("file", ("../../up/photo.jpg", PHOTO, "text/plain")),
        ("text", (None, "after")),
        ("options", (None, '{"run_id": "form", "metadata": {"k": 1}}')),
    ]
    assert http.post("/runs", files=form).json()["run_id"] == "form"
    started = http.get("/runs/form/events").json()["events"][0]["entry"]
    before, photo, after = started["input"]["parts"]
    assert (before, photo["name"], after) == ("before", "photo.jpg", "after")
    assert started["metadata"] == {"k": 1}


def test_pages_and_encoding_apply_to_uploads():
    pdf, text = make_pdf(["First", "Second", "Third"]), "£3.50".encode("cp1252")
    with serve_agent(Agent(MockLLM(lambda request: "ok"))) as http:
        http.post("/runs", data={"pages": "2-3"}, files={"file": pdf})
        start_run(http, [{"data": base64.b64encode(pdf).decode(), "pages": [2, 3]}])
        http.post("/runs", data={"encoding": "cp1252"}, files={"file": text})
        start_run(http, [{"data": base64.b64encode(text).decode(), "encoding": "cp1252"}])
        runs = reversed(http.get("/runs").json()["runs"])
        events = [http.get(f"/runs/{run['run_id']}/events").json()["events"] for run in runs]
        refs = [journal[0]["entry"]["input"]["parts"][0] for journal in events]
        assert [ref["selection"]["pages"] for ref in refs[:2]] == [[2, 3]] * 2
        assert [ref["encoding"] for ref in refs[2:]] == ["cp1252"] * 2
        for fields in ({"pages": "0"}, {"pages": "1-999999"}, {"encoding": "zip"}):
            assert http.post("/runs", data=fields, files={"file": pdf}).status_code == 422
        assert start_run(http, [PHOTO_PART | {"pages": [0]}]).status_code == 422


def test_truncated_form_is_rejected(http):
    request = http.build_request("POST", "/runs", data={"text": "Look."}, files={"file": PHOTO})
    headers = {"content-type": request.headers["content-type"]}
    assert http.post("/runs", content=request.read()[:-100], headers=headers).status_code == 400


def test_unusual_metadata_does_not_break_run_list(http):
    body = b'{"input": "hi", "metadata": {"\\u0000": [1e999, NaN, %s]}}' % (b"9" * 400)
    assert http.post("/runs", content=body).status_code == 200
    assert http.get("/runs").status_code == 200


def test_structured_output_is_returned_as_json():
    class Total(BaseModel):
        cents: int

    with serve_agent(Agent(MockLLM(['{"cents": 5}']), output_type=Total)) as http:
        result = start_run(http, "Total?").json()
        assert result["output"] == {"cents": 5}
        assert http.get(f"/runs/{result['run_id']}/result").json() == result


def test_repeated_run_id_does_not_start_second_run(http):
    first, call_count = start_run(http, "hi", run_id="once").json(), http.agent.provider.calls_made
    assert start_run(http, "hi", run_id="once").json() == first
    assert http.agent.provider.calls_made == call_count
    assert start_run(http, "other", run_id="once").status_code == 409


@pytest.mark.parametrize("error", [ProviderError("No.", status_code=401), KeyError("a secret")])
def test_repeat_and_resume_report_permanent_error_as_first_call_did(error):
    with serve_agent(Agent(MockLLM([error]))) as http:
        first, repeated = (start_run(http, "hi", run_id="r") for _ in range(2))
        for response in (repeated, http.post("/runs/r/resume")):
            assert (response.status_code, response.json()) == (first.status_code, first.json())
            assert "retry-after" not in response.headers and "secret" not in response.text
        assert first.status_code >= 500 and http.agent.provider.calls_made == 1


def test_repeat_and_resume_continue_after_transient_error():
    outage = ProviderError("Down.", status_code=503, retry_after=20)
    with serve_agent(Agent(MockLLM([outage, outage, "first", outage, "second"]))) as http:
        for _ in range(2):
            failure = start_run(http, "hi", run_id="a")
            assert (failure.status_code, failure.json()["is_transient"]) == (502, True)
            assert 20 <= int(failure.headers["retry-after"]) <= 24
        assert start_run(http, "hi", run_id="a").json()["answer"] == "first"
        assert start_run(http, "hi", run_id="b").status_code == 502
        assert http.post("/runs/b/resume").json()["answer"] == "second"


def test_truncated_answer_has_status_incomplete():
    with serve_agent(Agent(MockLLM([Reply(("The total is 1,2",), "max_tokens")]))) as http:
        result = start_run(http, "Total?").json()
        assert (result["status"], result["stop_reason"]) == ("incomplete", "max_tokens")
        assert result["answer"] == "The total is 1,2"
        assert http.get("/runs?status=incomplete").json()["total"] == 1


@pytest.mark.parametrize("run_id", ["orders/7", "orders/7/events", "a%2Fb", "ü /%41?#"])
def test_any_run_id_is_addressable_when_percent_encoded(run_id):
    with serve_agent() as http:
        http.agent.run_sync("call pay", run_id=run_id)
        path = f"/runs/{quote(run_id, safe='')}"
        assert http.get(path).json()["run_id"] == run_id
        assert http.get(f"{path}/events?limit=1").json()["events"][0]["run_id"] == run_id
        assert http.post(f"{path}/approval", json={"approved": True}).json()["answer"] == "got paid"


@pytest.mark.parametrize("query", ["metadata=x", "metadata=", "staus=error", "limit=1&tenant=b"])
def test_unknown_filter_is_rejected(http, query):
    response = http.get(f"/runs?{query}")
    assert response.status_code == 422 and "parent_run_id" in response.text


def test_each_pause_type_can_be_continued(http):
    paused = start_run(http, "call capture").json()
    path, (call,) = f"/runs/{paused['run_id']}", paused["pending"]
    assert http.post(f"{path}/approval", json={"approved": True}).status_code == 409
    assert http.post(f"{path}/tool-results", json={"results": []}).status_code == 400
    results = [{"name": "capture", "call_id": call["id"], "parts": [PHOTO_PART]}]
    assert "64x48" in http.post(f"{path}/tool-results", json={"results": results}).json()["answer"]

    path = f"/runs/{start_run(http, 'call ask').json()['run_id']}"
    assert http.post(f"{path}/input", json={}).status_code == 422
    assert "64x48" in http.post(f"{path}/input", files={"file": PHOTO}).json()["answer"]

    path = f"/runs/{start_run(http, 'call pay').json()['run_id']}"
    assert http.post(f"{path}/approval", json={"approved": "no"}).status_code == 422
    assert http.post(f"{path}/approval", json={"approved": True}).json()["answer"] == "got paid"
    forked = http.post(f"{path}/retry").json()
    assert forked["answer"] == "got paid" and forked["run_id"] not in path


def test_stream_ends_with_result_event(http):
    response = start_run(http, "hi", "stream")
    assert response.text.startswith("id: 1\nevent: run_started\ndata: {")
    events = list(parse_sse(response.iter_lines()))
    assert (
        "".join(data["text"] for _, event_type, data in events if event_type == "text_delta")
        == "1 turns []"
    )
    assert (events[0][:2], events[-1][1]) == (("1", "run_started"), "result")
    assert events[-1][2]["answer"] == "1 turns []"


def test_client_disconnect_does_not_cancel_run_and_stream_can_resume():
    with serve_agent() as http:
        with http.stream("POST", "/runs?mode=stream", json={"input": "call wait"}) as response:
            last_id, _, event = next(
                e for e in parse_sse(response.iter_lines()) if e[1] == "tool_started"
            )
        path = f"/runs/{event['run_id']}"
        # In the default mode, disconnect once the run has started, without reading a response.
        with socket.create_connection(("127.0.0.1", http.base_url.port)) as connection:
            body = b'{"input": "call wait", "run_id": "disconnected"}'
            head = b"POST /runs HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
            connection.sendall(head % len(body) + body)
            wait_until(lambda: "tool_started" in http.get("/runs/disconnected/events").text)
        assert http.post(f"{path}/resume").status_code == 409
        with http.stream(
            "GET", f"{path}/events/stream", headers={"Last-Event-ID": last_id}
        ) as response:
            http.release_event.set()
            remaining_events = list(parse_sse(response.iter_lines()))
        stored = http.get(f"{path}/events", params={"after": last_id}).json()["events"]
        assert [data for event_id, _, data in remaining_events if event_id] == stored
        assert http.get(f"{path}/result").json()["answer"] == "got waited"
        reconnected = http.get(
            f"{path}/events/stream", headers={"Last-Event-ID": remaining_events[-1][0]}
        )
        assert reconnected.status_code == 204
        wait_until(lambda: get_status(http, "disconnected") == "success")


def test_cancel_stops_background_run(http):
    accepted = start_run(http, "call wait", "background")
    run_id = accepted.json()["run_id"]
    assert (accepted.status_code, get_status(http, run_id)) == (202, "running")
    assert http.post(f"/runs/{run_id}/cancel").json()["status"] == "cancelled"


def test_shutdown_releases_lease(tmp_path):
    agent_options = {"database_url": f"sqlite:///{tmp_path}/runs.db", "lease_seconds": 3600}
    with serve_agent(agent_options=agent_options) as http:
        start_run(http, "call wait", "background", run_id="suspended")
    with serve_agent(agent_options=agent_options, resume_abandoned=False) as http:
        abandoned_runs = http.get("/runs?abandoned=true").json()["runs"]
        assert [run["run_id"] for run in abandoned_runs] == ["suspended"]
        http.release_event.set()
        assert http.post("/runs/suspended/resume").json()["answer"] == "got waited"


def test_runs_and_events_are_paginated(http):
    headers = {"x-tenant": "pages"}
    for run_id in "xyz":
        http.post("/runs", json={"input": "call chart", "run_id": run_id}, headers=headers)
    page = http.get("/runs?limit=2&offset=1&status=success", headers=headers).json()
    assert ([run["run_id"] for run in page["runs"]], page["total"]) == (["y", "x"], 3)
    seqs, after = [], 0
    while after is not None:
        page = http.get(
            "/runs/x/events", params={"after": after, "limit": 2}, headers=headers
        ).json()
        seqs, after = seqs + [event["seq"] for event in page["events"]], page["next"]
    assert seqs == list(range(1, http.get("/runs/x", headers=headers).json()["entries"] + 1))


@pytest.mark.parametrize(
    ("name", "data", "disposition"),
    [
        ("photo.jpg", PHOTO, "inline"),
        ("page.html", b"<!doctype html><p>Hi<script>alert(1)</script>", "attachment"),
        (
            "logo.svg",
            b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"><script/></svg>',
            "attachment",
        ),
    ],
    ids=["jpeg", "html", "svg"],
)
def test_stored_media_cannot_execute_scripts(http, name, data, disposition):
    run_id = http.post("/runs", files={"file": (name, data)}).json()["run_id"]
    response = http.get(f"/runs/{run_id}/media/{hashlib.sha256(data).hexdigest()}")
    assert (response.content, response.headers["content-disposition"]) == (data, disposition)
    assert response.headers["x-content-type-options"] == "nosniff"
    assert response.headers["content-security-policy"].startswith("sandbox;")


async def test_read_router_distinguishes_purged_from_unknown_media(tmp_path):
    url = f"sqlite:///{tmp_path}/runs.db"
    async with make_agent(database_url=url) as agent, RunStore(url) as store:
        await agent.run(foveate.attach(PHOTO), run_id="photo")
        await agent.run("hi", run_id="plain")
        app = FastAPI()
        router = foveate.make_read_router(store=store, authorize=lambda _: asyncio.sleep(0))
        app.include_router(router, prefix="/my")
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            path = "http://app/my/runs/{}/media/" + PHOTO_SHA
            assert (await http.get(path.format("photo"))).content == PHOTO
            assert (await http.get(path.format("plain"))).status_code == 404
            await agent.blobs.purge(PHOTO_SHA)
            purged = await http.get(path.format("photo"))
    assert (purged.status_code, purged.json()["reason"]) == (410, "purged")


def test_every_route_returns_404_to_other_tenant_and_401_without_credentials(http):
    run_id = start_run(http, ["call pay", PHOTO_PART]).json()["run_id"]
    before = http.get(f"/runs/{run_id}").json()
    bodies = {"input": {"input": "x"}, "tool-results": {"results": []}}
    bodies["approval"] = {"approved": True}
    paths = http.get("/openapi.json").json()["paths"]
    checked_count = 0
    for path, method in ((p, m) for p in paths for m in paths[p] if p not in ("/health", "/ready")):
        target = path.format(run_id=run_id, sha256=PHOTO_SHA, conversation_id="c", chat_id="c")
        body = bodies.get(path.split("/")[-1])
        assert httpx.request(method, http.url + target, **CLIENT_OPTIONS).status_code == 401, path
        if "{run_id}" in path:
            response = http.request(method, target, json=body, headers={"x-tenant": "b"})
            assert (response.status_code, response.json()["error"]) == (404, "RunNotFoundError"), (
                path
            )
            checked_count += 1
    assert checked_count == 12
    other_tenant = {"x-tenant": "b"}
    assert http.get("/runs", headers=other_tenant).json() == {"runs": [], "total": 0}
    assert http.get("/runs?tenant=a&tenant_id=a", headers=other_tenant).status_code == 422
    replay = {"input": "hi", "runs": [run_id]}
    assert http.post("/runs", json=replay, headers=other_tenant).status_code == 404
    other_run_id = http.post("/runs", json={"input": "hi"}, headers=other_tenant).json()["run_id"]
    assert (
        http.get(f"/runs/{other_run_id}/media/{PHOTO_SHA}", headers=other_tenant).status_code == 404
    )
    assert http.get(f"/runs/{run_id}").json() == before


@pytest.mark.parametrize(
    ("body", "status_code"),
    [
        ({"input": " "}, 422),
        ({"input": "hi", "tenant_id": "b"}, 422),
        ({"input": "hi", "run_id": ".."}, 422),
        ({"input": [{"path": "photo.jpg"}]}, 422),
        ({"input": [PHOTO_PART | {"url": "https://files.invalid/a"}]}, 422),
        ({"input": [{"data": "!"}]}, 400),
        ({"input": [PHOTO_PART | {"media_type": "image/png"}]}, 400),
        ({"input": "hi", "history": [{"role": "assistant", "content": [PHOTO_PART]}]}, 422),
    ],
)
@pytest.mark.parametrize("mode", ["wait", "stream", "background"])
def test_invalid_input_is_rejected_before_run_is_created(http, body, status_code, mode):
    response = http.post("/runs", params={"mode": mode}, json=body, headers={"x-tenant": "bad"})
    assert response.status_code == status_code
    assert PHOTO_PART["data"][:20] not in response.text
    assert http.get("/runs", headers={"x-tenant": "bad"}).json()["total"] == 0


def test_file_paths_are_never_opened(http, tmp_path):
    (path := tmp_path / "photo.jpg").write_bytes(PHOTO)
    assert start_run(http, str(path)).json()["answer"] == "1 turns []"
    for url in (str(path), path.as_uri()):
        for response in (
            start_run(http, [{"url": url}]),
            http.post("/runs", files={"url": (None, url)}),
        ):
            assert (response.status_code, response.json()["error"]) == (400, "MediaFetchError")


@pytest.mark.parametrize("allow_private", [False, True])
def test_url_policy_applies_to_url_input(allow_private):
    files, hits = FastAPI(), []
    files.get("/photo")(lambda: hits.append(1) or Response(PHOTO))
    with serve_app(files) as url:
        port = httpx.URL(url).port
        urls = UrlPolicy(True, ["http"], [port], allow_private_networks=allow_private)
        with serve_agent(agent_options={"media": MediaPolicy(urls=urls)}) as http:
            response = start_run(http, [{"url": f"{url}/photo"}]).json()
    expected = ("1 turns [64x48]", None, 1) if allow_private else (None, "blocked_address", 0)
    assert (response.get("answer"), response.get("reason"), len(hits)) == expected


def test_error_response_has_run_id_and_hides_exception_text(http):
    provider_failure = start_run(http, "vendor down")
    assert provider_failure.status_code == 502
    assert get_status(http, provider_failure.json()["run_id"]) == "error"
    *_, (_, event_type, data) = parse_sse(start_run(http, "vendor down", "stream").iter_lines())
    assert (event_type, data["status"], data["error"]) == ("failure", 502, "ProviderError")
    crash = start_run(http, "bug")
    assert (crash.status_code, get_status(http, crash.json()["run_id"])) == (500, "error")
    assert "secret" not in crash.text


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("form", [False, True])
def test_max_body_bytes_is_enforced(http, chunked, form):
    def post_body(size):
        text = "word " * (size // 5)
        options = {"files": {"file": ("a.txt", text)}} if form else {"json": {"input": text}}
        request = http.build_request("POST", "/runs", **options)
        body = iter([request.read()]) if chunked else request.read()
        headers = {"content-type": request.headers["content-type"]}
        return http.post("/runs", content=body, headers=headers).status_code

    assert (post_body(90_000), post_body(110_000)) == (200, 413)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Host": "127.0.0.1.example:8000"},
        {"Origin": "https://page.example"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"X-Forwarded-For": "203.0.113.9"},
    ],
    ids=str,
)
def test_default_app_accepts_only_local_clients(local_http, headers):
    for path in ("/runs", "/openapi.json", "/.well-known/agent-card.json"):
        assert local_http.get(path, headers=headers).status_code == 403
    for path in ("/runs", "/a2a"):
        response = local_http.post(path, files={"text": (None, "hi")}, headers=headers)
        assert response.status_code == 403
    for host in ("localhost:8000", "[::1]:8000", "127.0.0.1"):
        assert local_http.get("/runs", headers={"Host": host}).json()["total"] == 0


def test_bearer_token_is_verified():
    with serve_agent(token="s3cret") as http:
        for header, status_code in [
            (b"Bearer s3cret", 200),
            (b"Bearer s3cre", 401),
            (b"Bearer \xe9", 401),
        ]:
            assert http.get("/runs", headers={"Authorization": header}).status_code == status_code
        assert http.get("/health").status_code == 200
    with pytest.raises(ValueError, match="token"):
        make_app(make_agent(), token="")


def test_authorize_returning_false_rejects_request():
    with serve_agent(authorize=lambda request: False) as http:
        assert start_run(http, "hi").status_code == 500
        assert http.agent.provider.calls_made == 0


def test_importing_foveate_does_not_import_server_dependencies():
    source = "import sys, foveate; print({'fastapi', 'a2a', 'httpx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", source], text=True).strip() == "set()"


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(tmp_path):
    # The server must not fetch the URLs that the fuzzer generates.
    agent_options = {"media": MediaPolicy(urls=UrlPolicy(fetch=False))}
    with serve_agent(
        agent_options=agent_options, token="t", headers={"Authorization": "Bearer t"}
    ) as http:
        ids = ["done", "capture", "ask", "pay"]
        for run_id in ids:
            start_run(
                http, ["hi" if run_id == "done" else f"call {run_id}", PHOTO_PART], run_id=run_id
            )
        (tmp_path / "schemathesis.toml").write_text(
            f"[dictionaries.runs]\nvalues = {ids}\n[parameters]\n"
            f'"path.run_id" = {{ dictionary = "runs", probability = 0.7 }}\n'
        )
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{http.url}/openapi.json"]
        command += ["-H", "Authorization: Bearer t", "--checks", "not_a_server_error"]
        command += ["--phases", "fuzzing", "--seed", "7", "--max-examples", "20"]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
        assert process.returncode == 0, process.stdout + process.stderr
        assert re.search(r"Tested: 23\b", process.stdout), process.stdout
        assert http.get("/runs").json()["total"] > len(ids)


def test_form_accepts_password_and_options_file_and_reports_invalid_upload_index(http):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(make_pdf(["Locked"])))
    writer.encrypt("open", algorithm="RC4-128")
    writer.write(encrypted := io.BytesIO())
    files = [
        ("file", PHOTO),
        ("file", encrypted.getvalue()),
        ("options", b'{"run_id": "encrypted"}'),
    ]
    error = http.post("/runs", files=files).json()
    assert (error["reason"], error["index"]) == ("locked", 1)
    result = http.post("/runs", files=files, data={"password": "open"}).json()
    assert (result["run_id"], result["status"]) == ("encrypted", "success")


def test_result_includes_empty_fields():
    def capture(): ...

    model = MockLLM([foveate.ToolCall("capture", id="c")])
    with serve_agent(Agent(model, tools=[foveate.tool("client")(capture)])) as http:
        result = start_run(http, "Go.").json()
    assert result["pending"] == [{"id": "c", "name": "capture", "params": {}}]
    assert result["usage"]["reasoning_tokens"] == 0
