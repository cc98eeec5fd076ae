"""The viewer's HTTP API."""

import hmac
import io

import aiohttp
import pytest
from PIL import Image

from foveate import Agent, attach
from foveate.serve.viewer import make_viewer
from foveate.testing import MockLLM
from tests.media.samples import (
    encode_image,
    is_near,
    make_animation,
    make_audio_video,
    make_pdf,
    make_quadrants,
)
from tests.support.browser import TOKEN, serve_viewer

AUTH_HEADERS = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture
async def agent():
    async with Agent(MockLLM(lambda request: "ok", audio_types=("audio/wav",))) as agent:
        yield agent


@pytest.fixture
async def http(agent):
    async with (
        serve_viewer(agent.store) as link,
        aiohttp.ClientSession(link.partition("#")[0]) as session,
    ):
        yield session


async def store_attachment(agent, data, name=None):
    result = await agent.run(attach(data, name=name), run_id="r")
    return result.messages[0].media[0].sha256


async def test_every_api_route_requires_token(agent, http):
    sha256 = await store_attachment(agent, encode_image(make_quadrants()))
    paths = ["runs", "run?run=r", "request?run=r&step=1"]
    paths += [f"file?run=r&sha256={sha256}", f"preview?run=r&sha256={sha256}&side=64"]
    paths += [f"text?run=r&sha256={sha256}"]

    async def get_statuses(**headers):
        return {(await http.get(f"api/{path}", headers=headers)).status for path in paths}

    assert await get_statuses() == {401}
    assert await get_statuses(Authorization="Bearer wrong-é") == {401}
    assert await get_statuses(Cookie=f"token={TOKEN}") == {401}
    assert await get_statuses(**AUTH_HEADERS) == {200}
    assert "Set-Cookie" not in (await http.post("api/session", headers=AUTH_HEADERS)).headers


async def test_signature_authorizes_only_the_signed_url(agent, http):
    result = await agent.run([attach(b"one"), attach(b"two")], run_id="r")
    sha256, other_sha256 = [ref.sha256 for ref in result.messages[0].media]
    path = f"api/file?run=r&sha256={sha256}"
    signature = hmac.new(TOKEN.encode(), f"/{path}".encode(), "sha256").hexdigest()
    url = f"{path}&signature={signature}"
    assert await (await http.get(url)).read() == b"one"
    for other_url in (
        url.replace(sha256, other_sha256),
        url.replace("&signature", f"&sha256={other_sha256}&signature"),
        f"{url}&sha256={other_sha256}",
        url.replace("run=r", "run=r&tenant=other"),
        url.replace("api/file", "api/run"),
        f"{path}&signature=",
        f"{path}&signature=é",
        f"{path}&signature={TOKEN}",
    ):
        assert (await http.get(other_url)).status == 401, other_url
    headers = {"Authorization": f"Bearer {signature}"}
    assert (await http.get("api/runs", headers=headers)).status == 401


@pytest.mark.parametrize("host", ["example.test", "localhost.example.test", "127.0.0.1.test:80"])
async def test_non_loopback_host_is_rejected_despite_valid_token(http, host):
    for path in ("", "api/runs"):
        assert (await http.get(path, headers=AUTH_HEADERS | {"Host": host})).status == 400
        assert (await http.get(path, headers=AUTH_HEADERS | {"Host": "localhost:1"})).status == 200


def test_short_token_is_rejected(agent):
    with pytest.raises(ValueError, match="16 or more"):
        make_viewer(agent.store, token="")


async def test_invalid_requests_return_client_errors(agent, http):
    sha256 = await store_attachment(agent, b"plain text", "notes.txt")
    for path, status in {
        "static/absent.js": 404,
        "api/run?run=absent": 404,
        "api/run?run=r&tenant=other": 404,
        "api/run?run=%00": 404,
        "api/request?run=r&step=0": 404,
        "api/request?run=r&step=2": 404,
        f"api/preview?run=r&sha256={sha256}&side=99999": 422,
        f"api/preview?run=r&sha256={'0' * 64}&side=64": 404,
        f"api/text?run=r&sha256={sha256}&encoding=absent": 422,
        f"api/playback?run=r&sha256={sha256}": 415,
    }.items():
        assert (await http.get(path, headers=AUTH_HEADERS)).status == status, path


async def test_file_name_cannot_add_a_header(agent, http):
    path = f"api/file?run=r&sha256={(sha256 := await store_attachment(agent, b'text'))}"
    for query, name in {"": f"{sha256[:12]}.txt", "&name=a%0D%0Ab%22": "a%0D%0Ab%22"}.items():
        response = await http.get(path + query, headers=AUTH_HEADERS)
        assert response.headers["Content-Disposition"] == f"attachment; filename*=utf-8''{name}"


def make_heic():
    pytest.importorskip("pillow_heif").from_pillow(make_quadrants()).save(data := io.BytesIO())
    return data.getvalue()


RED_SVG = b'<svg xmlns="http://www.w3.org/2000/svg" width="120" height="80">'
RED_SVG += b'<path d="M0 0H60V40H0" fill="red"/></svg>'


@pytest.mark.parametrize(
    "make_file",
    [
        make_heic,
        lambda: encode_image(make_quadrants(), "TIFF"),
        lambda: RED_SVG,
        lambda: make_audio_video(video_codec="mpeg4"),
    ],
    ids=["heic", "tiff", "svg", "video"],
)
async def test_formats_that_browsers_cannot_display_have_preview(agent, http, make_file):
    sha256 = await store_attachment(agent, make_file())
    response = await http.get(f"api/preview?run=r&sha256={sha256}&side=90", headers=AUTH_HEADERS)
    assert response.content_type in ("image/png", "image/jpeg")
    preview = Image.open(io.BytesIO(await response.read())).convert("RGB")
    assert preview.size == (90, 60)
    assert is_near(preview.getpixel((10, 10)), (255, 0, 0))


@pytest.mark.parametrize(
    "data", [make_pdf(["one", "two"]), make_animation(frames=2)], ids=["pdf", "gif"]
)
async def test_each_page_has_distinct_preview(agent, http, data):
    path = f"api/preview?run=r&sha256={await store_attachment(agent, data)}&side=400&page="
    first, second, third = [
        await http.get(f"{path}{page}", headers=AUTH_HEADERS) for page in (1, 2, 3)
    ]
    assert (first.status, second.status, third.status) == (200, 200, 400)
    assert await first.read() != await second.read()


async def test_text_preview_is_plain_text(agent, http):
    sha256 = await store_attachment(agent, b"<b>plain</b>", "notes.txt")
    response = await http.get(f"api/preview?run=r&sha256={sha256}&side=64", headers=AUTH_HEADERS)
    assert (response.content_type, await response.text()) == ("text/plain", "<b>plain</b>")


async def test_purged_file_is_neither_served_nor_cached(agent, http):
    sha256 = await store_attachment(agent, encode_image(make_quadrants()))
    paths = [f"api/file?run=r&sha256={sha256}", f"api/preview?run=r&sha256={sha256}&side=64"]
    for path in paths:
        assert (await http.get(path, headers=AUTH_HEADERS)).headers["Cache-Control"] == "no-store"
    await agent.blobs.purge(sha256)
    assert [(await http.get(path, headers=AUTH_HEADERS)).status for path in paths] == [404, 404]
