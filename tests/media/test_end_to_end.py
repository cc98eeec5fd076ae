"""Files from users and tools, sent through an agent to a fake server that validates requests."""

import io
import re

import pybase64
import pytest
from PIL import Image as Pillow
from PIL import ImageFont

from foveate import (
    Agent,
    FoveateError,
    Image,
    InvalidMediaError,
    MediaPolicy,
    UnsupportedModalityError,
    attach,
    look,
    tool,
)
from foveate.core.attachments import MEDIA_ID
from foveate.llm import resolve_provider
from foveate.media.worker_pool import WorkerPool
from tests.media import samples
from tests.media.samples import CORPUS_ROWS, SECRET, encode_image, get_corpus_path, make_quadrants
from tests.support.fake_server import FakeServer, ScriptedReply

NO_FILES = {"pdf": False, "audio": False}
# Each entry has the model name, the fake server's limits and the supported modalities.
MODELS = {
    "anthropic": ("anthropic:claude-sonnet-4-6", {}, "image pdf"),
    "chat": ("openai:gpt-5.4", {}, "image pdf"),
    "responses": ("openai-responses:gpt-5.4", {}, "image pdf"),
    "gemini": ("gemini:gemini-3.5-flash", {}, "image pdf audio video"),
    "converse": ("bedrock:us.amazon.nova-2-lite-v1:0", {}, "image pdf video"),
    "vision-only": (
        "openai:llava",
        NO_FILES | {"image_types": ["image/png", "image/jpeg"]},
        "image",
    ),
    "text-only": ("openai:o3-mini", NO_FILES | {"vision": False}, ""),
}
EXPECTED_TEXT = {
    "shift-jis.csv": "名前",
    "quoted.csv": "a,b,c,d",
    "sheets.xlsx": "Alpha",
    "paper.docx": "# Abstract",
    "tables.docx": "| Header 0.0 |",
    "slides.pptx": "AutoGen",
    "book.epub": "Chapter 2: More Content",
    "blog.html": "Inference Parameter",
    "form.pdf": "Alice",
    "text-latex.pdf": "Lorem ipsum",
    "receipt.pdf": "TXN-98765",
}


class AgentHarness:
    """An agent connected to a fake server, whose scripted model can call a `fetch` tool."""

    def __init__(self, model, tools=(), media=None, **limits):
        @tool()
        async def fetch():
            """Fetch a file."""
            return self.file

        name, default_limits, modalities = MODELS[model]
        self.modalities, self.script = modalities.split(), []
        self.server = FakeServer(
            lambda _: self.script.pop() if self.script else "ok", **default_limits | limits
        )
        self.name, self.settings = name, {"tools": [fetch, *tools], "media": media or MediaPolicy()}

    async def __aenter__(self):
        url = self.server.__enter__().url + "/v1" * self.name.startswith("openai")
        provider = resolve_provider(self.name, base_url=url, api_key="key")
        self.agent = await Agent(provider=provider, **self.settings).__aenter__()
        return self

    async def __aexit__(self, *exception):
        await self.agent.__aexit__(*exception)
        self.server.__exit__(*exception)
        assert [r.error for r in self.server.requests if r.status != 200] == []

    async def send_message(self, *contents, **options):
        self.result = await self.agent.run(list(contents), **options)
        assert self.result.answer == "ok"
        return self.server.requests[-1]

    async def send_as_user(self, file):
        return await self.send_message("What is this?", file)

    async def send_as_tool_result(self, file):
        self.file, self.script = file, [ScriptedReply(calls=[("fetch", {})])]
        return await self.send_message("Fetch it.")

    async def send_follow_up(self):
        return await self.send_message("And now?", runs=[self.result.run_id])


def get_media(request):
    return [*request.images, *request.pdfs, *request.audio, *request.videos]


def assert_no_metadata(request):
    for part in get_media(request):
        markers = (b"Exif\0\0", b"ns.adobe.com/exif", b"Photoshop 3.0", SECRET.encode(), b"+51.5")
        assert [marker for marker in markers if marker in part.bytes] == []
    for part in request.images:
        (image := part.open()).load()
        assert not image.getexif() and not getattr(image, "text", None)
        assert not image.info.keys() & {"xmp", "comment", "mp"}
    for part in request.audio + request.videos:
        with pytest.importorskip("av").open(io.BytesIO(part.bytes)) as file:
            tags = {key.lower() for source in (file, *file.streams) for key in source.metadata}
            kinds = sorted(stream.type for stream in file.streams)
        technical_tags = (
            "encoder duration language handler_name vendor_id major_brand minor_version"
        )
        assert tags <= {*technical_tags.split(), "compatible_brands"}
        assert kinds in ([["audio"]] if part in request.audio else [["video"], ["audio", "video"]])


def get_expected_representation(row, modalities):
    kind = row["kind"].partition("/")[0]
    if kind in ("text", "document"):
        return "text"
    if kind == "video" and "vorbis" in row["note"] and "audio" not in modalities:
        modalities = set(modalities) - {"video"}  # That clip is always sent as frames and audio.
    if kind in modalities:
        return kind
    if kind != "audio" and "image" in modalities:
        return "image"
    readable = row["kind"] == "image/svg" or (kind == "pdf" and "no text layer" not in row["note"])
    return "text" if readable else None


def assert_file_received(request, row, representation):
    count = float(row["frames_pages_seconds"] or 0)
    if row["kind"] == "pdf" and count > 100 and not request.pdfs:
        assert f"page {count:.0f} of {count:.0f}" in request.text
    elif representation == "pdf":
        assert [part.pages for part in request.pdfs] == [count]
    elif representation in ("audio", "video"):
        (clip,) = request.audio + request.videos
        assert clip.seconds == pytest.approx(count, abs=0.25)
        # Vorbis stores tags inside the stream, so that clip is sent as frames and audio.
        assert representation == "audio" or (
            request.images if "vorbis" in row["note"] else request.videos
        )
    elif representation == "text":
        assert "</attachment" in request.text
    else:
        if row["kind"].startswith("video"):
            assert len(request.images) >= count and "sound of doc_" in request.text
        else:
            assert len(request.images) >= min(count, 6)
        if row["width"] and row["file"] not in ("receipt.pdf", "fax-orient-6.tif"):
            width, height = request.images[0].size
            assert width / height == pytest.approx(int(row["width"]) / int(row["height"]), rel=0.01)
            assert width >= min(int(row["width"]), 700)
    if representation != "pdf":
        assert EXPECTED_TEXT.get(row["file"], "") in request.text
    assert_no_metadata(request)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("row", CORPUS_ROWS, ids=lambda row: row["file"])
@pytest.mark.slow
async def test_corpus_file_reaches_each_model_or_is_reported(row, model):
    file = attach(get_corpus_path(row["file"]))
    async with AgentHarness(model) as harness:
        if row["expect"] == "accept" and (
            representation := get_expected_representation(row, harness.modalities)
        ):
            for send_file in (harness.send_as_user, harness.send_as_tool_result):
                request = await send_file(file)
                assert_file_received(request, row, representation)
                is_unchanged = [part.bytes for part in get_media(request)] == [file.data]
                assert is_unchanged or harness.result.notices or file.data.decode() in request.text
            return
        locked = row["expect"] != "accept"
        with pytest.raises(InvalidMediaError if locked else UnsupportedModalityError):
            await harness.send_as_user(file)
        assert not harness.server.requests
        request = await harness.send_as_tool_result(file)
        assert ("is encrypted" if locked else "this model cannot take it") in request.text
        assert not get_media(request) and harness.result.notices


@pytest.mark.parametrize("row", CORPUS_ROWS, ids=lambda row: row["file"])
@pytest.mark.slow
async def test_corpus_file_without_fit_is_rejected_or_stripped_of_metadata(row):
    file = attach(get_corpus_path(row["file"]))
    async with AgentHarness("gemini", media=MediaPolicy(fit=False)) as harness:
        request = await harness.send_as_tool_result(file)
        assert_no_metadata(request)
        if not get_media(request) and "</attachment" not in request.text:
            assert row["kind"] not in ("image/jpeg", "image/png", "audio/mp3", "video/mp4")
            with pytest.raises(FoveateError):
                await harness.send_as_user(file)


@pytest.mark.parametrize(
    "policy",
    [
        {},
        {"fit": False},
        {"max_long_side": 60},
        {"allowed_media_types": ["image/jpeg", "audio/mpeg", "video/mp4", "application/pdf"]},
        {"ingest_hook": lambda request: request.data, "ingest_hook_version": "1"},
    ],
    ids=lambda policy: next(iter(policy), "default"),
)
async def test_location_metadata_never_reaches_the_provider(policy):
    files = (
        samples.make_tagged_photo(),
        samples.make_pdf(["Trip"], samples.make_tagged_photo()),
        samples.make_audio_video("mp3", audio_codec="libmp3lame"),
        samples.make_audio_video(video_codec="libx264"),
    )
    async with AgentHarness("gemini", media=MediaPolicy(**policy)) as harness:
        for data in files:
            assert SECRET.encode() in data
            request = await harness.send_as_user(attach(data))
            assert len(get_media(request)) == 1
            assert_no_metadata(request)


@pytest.mark.parametrize("model", ["chat", "responses"])
async def test_file_names_are_sent_valid_distinct_and_stable(model):
    def get_file_names(request):
        return re.findall(r'"filename": ?"(.*?)"', request.body.decode())

    original_names = ["Zoë's  plan #2.pdf", "Zoë's  plan #2.pdf", "計画.pdf", "x" * 250 + ".pdf"]
    files = [attach(samples.make_pdf([str(n)]), name=name) for n, name in enumerate(original_names)]
    async with AgentHarness(model) as harness:
        sent_names = get_file_names(await harness.send_message("Compare.", *files))
        assert [ref.name for ref in harness.result.messages[0].media] == original_names
        assert len(set(sent_names)) == 4 and all(
            re.fullmatch(r"[\w.-]{5,200}", n, re.A) for n in sent_names
        )
        assert get_file_names(await harness.send_follow_up()) == sent_names


async def test_jpeg_over_base64_limit_is_compressed_and_original_is_stored():
    data = encode_image(samples.make_noise(1380, 1380), "JPEG", quality=95, subsampling=0)
    assert 4_000_000 < len(data) < 5 * 2**20
    async with AgentHarness("vision-only", max_image_bytes=5 * 2**20) as harness:
        (image,) = (await harness.send_as_user(attach(data))).images
        assert image.size == (1380, 1380) and len(image.bytes) < len(data)
        assert await harness.agent.blobs.read(harness.result.messages[0].media[0].sha256) == data


async def test_one_pixel_image_is_enlarged():
    async with AgentHarness("vision-only") as harness:
        request = await harness.send_as_tool_result(attach(Pillow.new("RGB", (1, 1))))
        assert min(request.images[0].size) > 10 and "1x1" in request.text


async def test_images_are_converted_for_png_and_jpeg_only_server():
    files = [
        attach(encode_image(make_quadrants(), format)) for format in ("AVIF", "TIFF", "BMP", "WEBP")
    ]
    files += [attach(samples.make_heic()), Image(samples.make_svg(""), media_type="image/svg+xml")]
    async with AgentHarness("vision-only") as harness:
        from_tool = [part.sha256 for part in (await harness.send_as_tool_result(files)).images]
        assert len(from_tool) == len((await harness.send_follow_up()).images) == 6
        assert [part.sha256 for part in (await harness.send_message(*files)).images] == from_tool


async def test_placeholder_names_the_missing_extra(monkeypatch, tmp_path):
    file = attach(samples.make_heic())
    (tmp_path / "pillow_heif.py").write_text("raise ModuleNotFoundError")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("foveate.media.worker_pool._pool", WorkerPool())
    async with AgentHarness("anthropic") as harness:
        assert "pip install 'foveate" in (await harness.send_as_tool_result(file)).text
        await harness.send_follow_up()


async def test_m4a_is_sent_with_matching_media_type():
    m4a = attach(samples.make_audio_video("ipod"), media_type="audio/mp4")
    async with AgentHarness("gemini") as harness:
        (audio,) = (await harness.send_as_user(m4a)).audio
        assert audio.media_type in audio.matching_types and harness.result.notices


@pytest.mark.parametrize(
    "data", [b"<html>403</html>", encode_image(samples.make_noise(50, 50))[:4000]], ids=len
)
async def test_corrupt_download_is_rejected_before_sending(data):
    async with AgentHarness("anthropic") as harness:
        with pytest.raises(InvalidMediaError):
            await harness.send_as_user(attach(data, name="shot.png"))
        assert (
            "could not be used"
            in (await harness.send_as_tool_result(attach(data, name="shot.png"))).text
        )
        assert not (await harness.send_follow_up()).images


async def test_png_labelled_as_jpeg_is_sent_as_png():
    url = "data:image/jpeg;base64," + pybase64.b64encode_as_string(encode_image(make_quadrants()))
    async with AgentHarness("anthropic") as harness:
        assert (await harness.send_as_user(attach(url, name="a.jpg"))).images[
            0
        ].media_type == "image/png"


async def test_encrypted_pdf_becomes_placeholder_and_other_files_are_sent():
    async with AgentHarness("anthropic") as harness:
        request = await harness.send_as_tool_result(
            [attach(get_corpus_path("locked-password.pdf")), attach(make_quadrants())]
        )
        assert "is encrypted" in request.text and len(get_media(request)) == 1
        with_password = attach(get_corpus_path("locked-password.pdf"), password="openpassword")
        assert (await harness.send_as_user(with_password)).pdfs[0].pages == 1


async def test_pdf_over_page_limit_is_sent_as_text_and_look_returns_pages():
    data = samples.make_pdf([f"Line {number:03}" for number in range(1, 102)])
    policy = MediaPolicy(capability_overrides={"claude-sonnet-4-6": {"max_pages": 100}})
    async with AgentHarness("anthropic", [look], policy, max_pages=100) as harness:
        request = await harness.send_as_tool_result(attach(data))
        assert "Line 101" in request.text and not request.pdfs
        media_id = MEDIA_ID.search(request.text)[0]
        harness.script = [ScriptedReply(calls=[("look", {"id": media_id, "pages": [101]})])]
        assert len((await harness.send_follow_up()).images) == 1


@pytest.mark.slow
async def test_very_tall_image_remains_legible():
    page = Pillow.new("RGB", (1280, 20000), "white")
    words = samples.draw_words(page, (32, 10, 1280, 19980), ImageFont.load_default(14), step=53)
    async with AgentHarness("anthropic") as harness:
        request = await harness.send_as_user(attach(page))
    recognized = samples.recognize_words(part.open() for part in request.images)
    assert sum(word in recognized for word in words) >= 0.95 * len(words)


@pytest.mark.slow
async def test_small_print_in_a_48_megapixel_photo_is_legible_through_look():
    photo = Pillow.new("RGB", (8000, 6000), (225, 220, 205))
    words = samples.draw_words(photo, (4850, 3650, 5600, 4150), ImageFont.load_default(16))
    sideways = encode_image(
        photo.transpose(Pillow.Transpose.ROTATE_90), "JPEG", exif=samples.make_exif(6)
    )
    async with AgentHarness("anthropic", [look]) as harness:
        media_id = MEDIA_ID.search((await harness.send_as_user(attach(sideways))).text)[0]
        harness.script = [
            ScriptedReply(calls=[("look", {"id": media_id, "region": [0.6, 0.6, 0.7, 0.7]})])
        ]
        full_image, zoomed = (await harness.send_follow_up()).images
    assert not samples.recognize_words([full_image.open()]) & set(words)
    recognized = samples.recognize_words([zoomed.open()])
    assert sum(word in recognized for word in words) >= 0.95 * len(words)
