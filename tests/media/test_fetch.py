"""URL downloads. A fake resolver maps every host to a loopback server that the test starts."""

import asyncio
import gzip
import ssl
import traceback
import tracemalloc
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest
import trustme
from aiohttp import web

from foveate import Agent, File, Image, MediaFetchError, MediaPolicy, MockLLM, UrlPolicy, attach
from foveate.media import fetch as fetch_module
from tests.media.samples import encode_image, make_quadrants

PNG = encode_image(make_quadrants())
PAGE = b"\n<!DOCTYPE html><html><body><p>Please sign in</p></body></html>"
SECRET = "s3cr3t"


class LoopbackSite:
    """Serves each response or handler in `replies` in order, and then a PNG."""

    def __init__(self):
        self.replies, self.requests, self.lookups = [], [], []
        self.addresses = ["127.0.0.1"]

    async def handle_request(self, request):
        self.requests.append(request)
        reply = self.replies.pop(0) if self.replies else web.Response(body=PNG)
        return reply if isinstance(reply, web.StreamResponse) else await reply(request)

    async def resolve_host(self, host, port):
        self.lookups.append(host)
        return self.addresses

    def make_url(self, host="files.test", scheme="https", name="a"):
        return f"{scheme}://{host}:{self.ports[scheme]}/{SECRET}/{name}?key={SECRET}"

    def make_policy(self, **changes):
        default_policy = UrlPolicy(
            allowed_ports=tuple(self.ports.values()), allow_private_networks=True
        )
        return replace(default_policy, **changes)

    async def fetch_url(self, url=None, max_bytes=100_000, **changes):
        source = Image.from_url(url or self.make_url()) if isinstance(url, str | None) else url
        return await fetch_module.fetch_attachment(source, self.make_policy(**changes), max_bytes)

    async def get_fetch_error(self, *args, **options):
        with pytest.raises(MediaFetchError) as raised:
            await self.fetch_url(*args, **options)
        error = raised.value
        assert error.__context__ is None
        assert SECRET not in "".join(traceback.format_exception(error)) + repr(vars(error))
        return error


@pytest.fixture
async def site(monkeypatch):
    site, authority = LoopbackSite(), trustme.CA()
    server_context, client_context = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.create_default_context(),
    )
    authority.issue_cert("files.test", "eu.cdn.test").configure_cert(server_context)
    authority.configure_trust(client_context)
    monkeypatch.setattr(fetch_module, "resolve_host", site.resolve_host)
    monkeypatch.setattr(fetch_module, "get_ssl_context", lambda: client_context)
    site.ports = {}
    async with AsyncExitStack() as stack:
        for scheme, context in (("https", server_context), ("http", None)):
            runner = web.ServerRunner(web.Server(site.handle_request, handler_cancellation=True))
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
            site.ports[scheme] = runner.addresses[0][1]
        yield site


def make_redirect(location):
    return web.Response(status=302, headers={"Location": location, "Set-Cookie": "seen=1"})


def make_endless_handler(chunk, interval=0, **headers):
    async def stream_forever(request):
        await (response := web.StreamResponse(headers=headers)).prepare(request)
        while True:
            await response.write(chunk)
            await asyncio.sleep(interval)

    return stream_forever


async def test_connection_uses_the_validated_address(site):
    fetched = await site.fetch_url(Image.from_url(site.make_url(), detail="low"))
    assert (fetched.data, fetched.url, fetched.name, fetched.detail) == (PNG, None, None, "low")
    assert site.lookups == ["files.test"]
    assert site.requests[0].host == f"files.test:{site.ports['https']}"


async def test_signed_url_is_unchanged_and_unencoded_url_is_quoted(site):
    base = f"https://files.test:{site.ports['https']}"
    site.replies = [make_redirect("/b%7E?sig=c%2Fd%3A")]
    await site.fetch_url(f"{base}/a%2Cb?sig=a%2Fb%3D#top")
    await site.fetch_url(f"{base}/my café.png")
    paths = [request.raw_path for request in site.requests]
    assert paths == ["/a%2Cb?sig=a%2Fb%3D", "/b%7E?sig=c%2Fd%3A", "/my%20caf%C3%A9.png"]


async def test_certificate_must_match_host(site):
    error = await site.get_fetch_error(site.make_url("other.test"))
    assert (error.reason, error.host, site.requests) == ("connect", "other.test", [])


async def test_only_public_authorities_are_trusted(site, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(fetch_module, "resolve_host", site.resolve_host)
    assert "TLS" in str(await site.get_fetch_error())


async def test_proxy_variables_are_ignored(site, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{site.ports['http']}")
    await site.fetch_url()
    assert [request.method for request in site.requests] == ["GET"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"fetch": False}, "disabled"),
        ({"allowed_schemes": ("http",)}, "scheme"),
        ({"allowed_ports": UrlPolicy().allowed_ports}, "port"),
        ({"allowed_hosts": ()}, "host_not_allowed"),
        ({"allowed_hosts": ("iles.test", "*.files.test", "*.es.test")}, "host_not_allowed"),
        ({"allow_private_networks": False}, "blocked_address"),
    ],
)
async def test_policy_rejects_url_before_any_request(site, changes, reason):
    assert (await site.get_fetch_error(**changes)).reason == reason
    assert not site.requests


@pytest.mark.parametrize("host", ["files.test", "FILES.test", "eu.cdn.test"])
async def test_allowed_hosts_are_names_or_wildcards(site, host):
    assert await site.fetch_url(site.make_url(host), allowed_hosts=("Files.test", "*.cdn.test"))


@pytest.mark.parametrize(
    "url", ["a.png", "https://", "https://[", "https://files.test:x/", "ftp://files.test/"]
)
async def test_invalid_url_is_rejected(site, url):
    assert (await site.get_fetch_error(url)).reason == "scheme"
    assert not site.lookups


async def test_url_with_credentials_is_rejected(site):
    assert (
        await site.get_fetch_error(site.make_url(f"me:{SECRET}@files.test"))
    ).reason == "credentials"


async def test_dns_error_includes_host(site):
    site.addresses = []
    error = await site.get_fetch_error()
    assert error.reason == "dns" and "files.test" in str(error)


async def test_literal_ip_address_is_checked(site):
    error = await site.get_fetch_error(site.make_url("127.0.0.1"), allow_private_networks=False)
    assert (error.reason, site.requests) == ("blocked_address", [])


async def test_every_address_of_every_hop_is_checked(site, monkeypatch):
    # Both addresses denote the loopback server, but only the first is treated as allowed.
    monkeypatch.setattr(
        fetch_module, "is_address_allowed", lambda address, _: address == "127.0.0.1"
    )

    async def change_addresses(request):
        site.addresses = ["127.0.0.1", "::ffff:127.0.0.1"]
        return make_redirect(site.make_url())

    site.replies = [change_addresses]
    assert (await site.get_fetch_error()).reason == "blocked_address"
    assert len(site.requests) == 1


@pytest.mark.parametrize(
    ("addresses", "by_default", "with_private"),
    [
        ("1.2.3.4 2600::1 ::ffff:1.2.3.4 64:ff9b::102:304", True, True),
        ("127.0.0.1 ::1 10.0.0.1 172.16.0.1 192.168.0.1 100.64.0.1 fd12::1 fec0::1", False, True),
        ("::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::", False, True),
        ("169.254.1.1 ::ffff:169.254.1.1 fe80::1%lan 224.0.0.1 ff02::1", False, False),
        ("0.0.0.0 :: 240.0.0.1 255.255.255.255 ::10.0.0.1", False, False),
    ],
)
def test_addresses_are_classified(addresses, by_default, with_private):
    """Classification only parses the strings. Nothing is resolved and no socket is opened."""
    for address in addresses.split():
        assert fetch_module.is_address_allowed(address, UrlPolicy()) is by_default
        assert (
            fetch_module.is_address_allowed(address, UrlPolicy(allow_private_networks=True))
            is with_private
        )


async def test_redirects_are_followed_up_to_the_limit_without_cookies(site):
    site.replies = [
        make_redirect("/b"),
        make_redirect(site.make_url("eu.cdn.test")),
        make_redirect("c"),
    ]
    assert (await site.fetch_url()).data == PNG
    assert not any(request.cookies for request in site.requests)
    site.replies = [make_redirect("/again") for _ in range(4)]
    assert (await site.get_fetch_error()).reason == "redirect"
    assert len(site.requests) == 8


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ({"scheme": "http"}, "scheme"),
        ({"host": "eu.cdn.test"}, "host_not_allowed"),
        ({"host": "me:pw@files.test"}, "credentials"),
    ],
)
async def test_redirect_is_checked_against_policy(site, target, reason):
    site.replies = [make_redirect(site.make_url(**target))]
    assert (await site.get_fetch_error(allowed_hosts=["files.test"])).reason == reason
    assert len(site.requests) == 1


async def test_size_limit_applies_regardless_of_headers(site):
    assert await site.fetch_url(max_bytes=len(PNG))
    assert (await site.get_fetch_error(max_bytes=len(PNG) - 1)).reason == "too_large"
    assert (
        await site.get_fetch_error(Image.from_url(site.make_url(), max_part_bytes=9))
    ).reason == "too_large"
    site.replies = [make_endless_handler(bytes(4096))]
    assert (await site.get_fetch_error()).reason == "too_large"


async def test_size_limit_applies_during_decompression(site):
    bodies = [(gzip.compress(PNG), "gzip"), (gzip.compress(bytes(64 << 20)), "gzip"), (PNG, "br")]
    site.replies = [web.Response(body=b, headers={"Content-Encoding": e}) for b, e in bodies]
    assert (await site.fetch_url()).data == PNG
    tracemalloc.start()
    try:
        assert (await site.get_fetch_error()).reason == "too_large"
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert (await site.get_fetch_error()).reason == "content_encoding"


@pytest.mark.parametrize(
    ("interval", "timeout_name"), [(3600, "read_timeout"), (0.01, "total_timeout")]
)
async def test_stalled_or_endless_response_times_out(site, interval, timeout_name):
    site.replies = [make_endless_handler(b"x", interval)]
    timeouts = {"read_timeout": 3600, "total_timeout": 3600, timeout_name: 0.3}
    assert (await site.get_fetch_error(**timeouts)).reason == "timeout"


async def test_truncated_body_is_rejected(site):
    async def send_truncated_body(request):
        await (response := web.StreamResponse(headers={"Content-Length": "9999"})).prepare(request)
        await response.write(PNG)
        request.transport.close()
        return response

    site.replies = [send_truncated_body]
    assert (await site.get_fetch_error()).reason == "connect"


async def test_custom_fetcher_bypasses_url_checks_but_not_size_limit(site):
    calls = []

    async def fetch_from_vault(url, max_bytes):
        calls.append((url, max_bytes))
        if max_bytes == 1:
            raise KeyError(url)
        return PNG

    assert (await site.fetch_url(url := f"vault:{SECRET}", fetcher=fetch_from_vault)).data == PNG
    assert (await site.get_fetch_error(url, 9, fetcher=fetch_from_vault)).reason == "too_large"
    assert "KeyError" in str(await site.get_fetch_error(url, 1, fetcher=fetch_from_vault))
    assert (
        await site.get_fetch_error(url, fetcher=fetch_from_vault, fetch=False)
    ).reason == "disabled"
    assert (calls, site.lookups) == ([(url, 100_000), (url, 9), (url, 1)], [])


@pytest.fixture
async def agent(site, tmp_path):
    model, policy = MockLLM(lambda request: "ok"), MediaPolicy(urls=site.make_policy())
    async with Agent(model, media=policy, database_url=f"sqlite:///{tmp_path}/runs.db") as agent:
        yield agent


def get_last_media(agent):
    return [media for turn in agent.provider.requests[-1].turns for media in turn.media]


@pytest.mark.parametrize("declared", ["image/jpeg", "text/html"])
async def test_detected_type_overrides_content_type_header(site, agent, declared):
    site.replies = [web.Response(body=PNG, content_type=declared)]
    await agent.run(["What is this?", attach(site.make_url(name="a.jpg"))])
    assert [media.media_type for media in get_last_media(agent)] == ["image/png"]


async def test_expired_url_is_not_fetched_again(site, agent, tmp_path):
    first = await agent.run(["What is this?", Image.from_url(site.make_url())])
    sent_media, site.replies = get_last_media(agent), [web.Response(status=410)]
    await agent.run("And its colours?", runs=[first.run_id])
    assert len(sent_media) == len(site.requests) == 1 and get_last_media(agent) == sent_media
    assert SECRET not in repr(agent.provider.requests)
    assert SECRET.encode() not in b"".join(path.read_bytes() for path in tmp_path.iterdir())


async def test_client_sends_user_agent_and_rejects_error_pages(site, agent):
    await agent.run([Image.from_url(site.make_url())])
    assert site.requests[0].headers["User-Agent"].startswith("foveate")
    for status, source, reason in [
        (403, Image.from_url(site.make_url()), "http_status"),
        (200, Image.from_url(site.make_url()), "web_page"),
        (200, attach(site.make_url(name="cat.png")), "web_page"),
    ]:
        site.replies = [web.Response(status=status, body=PAGE, content_type="image/png")]
        with pytest.raises(MediaFetchError) as raised:
            await agent.run([source])
        assert raised.value.reason == reason
    assert agent.provider.calls_made == 1


async def test_web_page_is_accepted_as_file(site, agent):
    site.replies = [web.Response(body=PAGE, content_type="text/html")]
    await agent.run([File.from_url(site.make_url())])
    assert "Please sign in" in agent.provider.requests[0].turns[0].text
