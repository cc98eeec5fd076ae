"""Format detection, rejection of invalid files, and properties of every conversion."""

import functools
import io
import random
import subprocess
import sys

import pybase64
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from PIL import Image as Pillow

from foveate.core.attachments import Audio, File, Image
from foveate.core.errors import (
    FoveateError,
    InvalidMediaError,
    MediaLimitError,
    UnsupportedModalityError,
)
from foveate.core.profile import Sizing
from foveate.core.renditions import RenderConstraints
from foveate.media import attach, convert_attachment, inspect_attachment, limits
from tests.media import samples
from tests.media.samples import MULTIMODAL, convert_file, encode_image, make_quadrants

PNG = encode_image(make_quadrants())
ERROR_PAGE = b"<!DOCTYPE html><html><body>403 Forbidden</body></html>"


def get_error_reason(attachment):
    with pytest.raises(InvalidMediaError) as raised:
        convert_attachment(
            attachment.data, inspect_attachment(attachment), RenderConstraints(profile=MULTIMODAL)
        )
    assert raised.value.__context__ is None
    return raised.value.reason


def test_attach_accepts_every_source_type(tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    url = "data:image/png;base64," + pybase64.b64encode_as_string(PNG)
    with path.open("rb") as file:
        for source in (path, str(path), PNG, bytearray(PNG), file, url):
            assert type(attachment := attach(source, detail="low")) is Image
            assert (attachment.data, attachment.detail) == (PNG, "low")
        assert not file.closed
    assert attach(path).name == "a.png"
    assert attach("https://example.com/a") == File.from_url("https://example.com/a")


@pytest.mark.parametrize("mode", ["1", "P", "RGBA", "CMYK", "I;16", "F", "YCbCr"])
def test_attach_accepts_pil_image_in_any_mode(mode):
    assert convert_file(Pillow.new(mode, (40, 30))).images[0].size == (40, 30)


def test_error_page_is_rejected_when_binary_file_is_expected():
    for attachment in (
        attach(ERROR_PAGE, name="shot.png"),
        attach(ERROR_PAGE, name="report.PDF"),
        File(ERROR_PAGE, type_hint="image/png"),
        Image(ERROR_PAGE),
        Audio(b"not found"),
        attach(random.Random(0).randbytes(2000)),
        attach(b"7z\xbc\xaf\x27\x1c" + bytes(100)),
    ):
        assert get_error_reason(attachment) == "unsupported_type"
    assert get_error_reason(attach(b"")) == get_error_reason(attach(b" \n")) == "empty"


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_truncated_image_is_rejected(format):
    data = encode_image(samples.make_noise(100, 100), format)
    assert get_error_reason(attach(data[: len(data) // 2])) == "corrupt"


def test_png_with_flipped_bit_is_rejected():
    assert get_error_reason(attach(PNG[:60] + bytes([PNG[60] ^ 1]) + PNG[61:])) == "corrupt"


def test_type_is_detected_from_bytes_and_must_match_declared_type():
    for attachment in (
        attach(PNG, name="a.jpg"),
        attach("data:image/jpeg;base64," + pybase64.b64encode_as_string(PNG)),
        attach(PNG, media_type="IMAGE/PNG; q=1"),
        attach(PNG, media_type="application/octet-stream"),
    ):
        assert inspect_attachment(attachment).media_type == "image/png"
    assert (
        inspect_attachment(
            attach(encode_image(make_quadrants(), "JPEG"), media_type="image/jpg")
        ).kind
        == "image"
    )
    assert get_error_reason(attach(PNG, media_type="image/jpeg")) == "type_mismatch"
    assert get_error_reason(attach(ERROR_PAGE, media_type="application/pdf")) == "type_mismatch"


@pytest.mark.parametrize(
    "text",
    ["BMW,Audi,Mercedes-Benz,Opel\n", "ID3,ID4\n1,2", "Files start with %PDF-1.7.", "See <svg >"],
)
def test_text_that_resembles_a_signature_is_text(text):
    assert convert_file(text.encode(), name="notes.xls").text == text


@pytest.mark.parametrize(
    "selection",
    [
        {"pages": (2,)},
        {"pages": (0,)},
        {"pages": ()},
        {"region": (0.5, 0, 0.5, 1)},
        {"region": (0, 0, 9, 9)},
    ],
)
@pytest.mark.parametrize(
    "data", [PNG, samples.make_pdf(["One"]), b"text"], ids=["png", "pdf", "text"]
)
def test_selection_outside_file_is_rejected(data, selection):
    with pytest.raises(InvalidMediaError) as raised:
        convert_file(data, **selection)
    assert raised.value.reason == "selection"


def convert_in_subprocess(setup, data):
    """Convert `data` in a subprocess, and return the first rendition's type or the error."""
    script = f"""
import sys
{setup}
from foveate.core.profile import Profile
from foveate.core.renditions import RenderConstraints
from foveate.media import attach, convert_attachment, inspect_attachment
assert "PIL" not in sys.modules
profile = Profile(vendor="", model="", vision="yes", audio_types=("audio/wav",))
try:
    file = attach(sys.stdin.buffer)
    constraints = RenderConstraints(profile=profile)
    result, _ = convert_attachment(file.data, inspect_attachment(file), constraints)
    print(result.renditions[0].media_type)
except Exception as error:
    print(type(error).__name__, getattr(error, "scope", None) or getattr(error, "extra", ""))
"""
    process = subprocess.run(
        [sys.executable, "-c", script], input=data, capture_output=True, check=True
    )
    return process.stdout.decode().strip()


def make_gif(frame_count):
    head, comma, frame = encode_image(Pillow.new("P", (1, 1)), "GIF")[:-1].partition(b",")
    return head + (comma + frame) * frame_count + b";"


BOMBS = {
    "frames": (lambda: make_gif(1_000_000), "frames"),
    "pixels": (lambda: samples.make_png_with_declared_size(16000, 16000), "image_pixels"),
    "side": (lambda: samples.make_png_with_declared_size(1, 100_000_000), "image_side"),
    "icon": (
        lambda: (
            b"\0\0\1\0\1\0"
            + bytes(8)
            + b"\xff\0\0\0\x16\0\0\0"
            + samples.make_png_with_declared_size(17000, 17000)
        ),
        "image_pixels",
    ),
    "gif": (
        lambda: b"GIF89a\xff\xff\xff\xff" + encode_image(make_quadrants(), "GIF")[10:],
        "image_pixels",
    ),
    "pages": (lambda: samples.make_pdf([""] * (limits.MAX_PAGES + 1)), "pages"),
    "zip": (lambda: samples.make_epub("<p/>" * 20_000_000), "unpacked_bytes"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced RLIMIT_AS")
@pytest.mark.parametrize("name", BOMBS)
@pytest.mark.slow
def test_decompression_bombs_are_rejected_under_memory_limit(name):
    make_bomb, scope = BOMBS[name]
    set_memory_limit = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))"
    assert convert_in_subprocess(set_memory_limit, make_bomb()) == f"MediaLimitError {scope}"


@pytest.mark.parametrize("name", ["pixels", "side", "icon", "gif"])
def test_oversized_image_header_is_rejected(name):
    make_bomb, scope = BOMBS[name]
    with pytest.raises(MediaLimitError) as raised:
        inspect_attachment(attach(make_bomb()))
    assert raised.value.scope == scope


def test_preload_imports_only_the_image_converter():
    script = """
import sys
from foveate import media
assert "PIL" not in sys.modules
media.preload_image_support()
print([name for name in ("PIL", "pypdfium2", "av", "lxml") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "['PIL']"


def test_missing_extra_is_reported_and_pcm_wav_needs_none():
    hide_extras = "sys.modules['av'] = sys.modules['pillow_heif'] = None"
    assert (
        convert_in_subprocess(hide_extras, b"\0\0\0\x18ftypheic" + bytes(40))
        == "MissingExtraError heic"
    )
    assert convert_in_subprocess(hide_extras, samples.make_audio_video()) == "MissingExtraError av"
    assert (
        convert_in_subprocess(hide_extras, samples.make_audio_video("wav", audio_codec="pcm_s16le"))
        == "audio/wav"
    )


FILE_FACTORIES = {
    "jpeg": lambda: encode_image(samples.make_noise(400, 300), "JPEG", exif=samples.make_exif(6)),
    "png": lambda: encode_image(samples.make_noise(200, 150).convert("LA")),
    "long": lambda: encode_image(make_quadrants(150, 2500)),
    "thin": lambda: encode_image(make_quadrants(900, 2)),
    "gif": samples.make_animation,
    "webp": lambda: encode_image(make_quadrants(), "WEBP", exif=samples.make_exif()),
    "tiff": lambda: samples.make_animation("TIFF", 4),
    "pdf": lambda: samples.make_pdf(["One", "", "Three"], samples.make_tagged_photo()),
    "epub": lambda: samples.make_epub(
        "<p>Day</p>" * 900 + '<img src="p.jpg"/>', samples.make_tagged_photo()
    ),
    "text": lambda: "Grüße, 世界\n".encode() * 3000,
    "wav": lambda: samples.make_audio_video("wav", 5, "pcm_s16le"),
    "video": lambda: samples.make_audio_video(seconds=5, video_codec="libx264"),
}


@functools.cache
def get_sample_file(name):
    return FILE_FACTORIES[name]()


def make_optional_integers(low, high):
    return st.none() | st.integers(low, high)


PROFILES = st.builds(
    functools.partial(replace, MULTIMODAL),
    vision=st.sampled_from(["yes", "unknown", "no"]),
    pdf=st.booleans(),
    image_types=st.sampled_from([MULTIMODAL.image_types, ("image/png",), ("image/jpeg",)]),
    audio_types=st.sampled_from([(), ("audio/wav",), ("audio/mpeg",)]),
    video_types=st.sampled_from([(), ("video/mp4",)]),
    sizing=st.sampled_from(
        [Sizing(400), Sizing(600, 200, 128, None, 170, 85), Sizing(500, None, 28, 90)]
    ),
    min_side=st.integers(1, 60),
    max_side=st.integers(100, 3000),
    many_image_side=make_optional_integers(100, 500),
    max_images=st.integers(1, 8),
    max_pages=st.integers(1, 5),
    max_audio_seconds=make_optional_integers(1, 8),
    max_part_bytes=st.integers(40_000, 200_000),
    max_file_bytes=st.integers(50_000, 200_000),
    max_request_bytes=st.integers(110_000, 500_000),
)
SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "fit": st.booleans(),
        "max_pixels": st.integers(40_000, 200_000),
        "max_image_bytes": st.integers(30_000, 100_000),
        "max_part_bytes": st.integers(40_000, 100_000),
        "max_tokens": st.integers(300, 9_000),
        "pdf_as": st.sampled_from(["pages", "text"]),
        "pages": st.just((1,)),
        "region": st.just((0.1, 0.2, 0.8, 0.9)),
    },
)


@pytest.mark.parametrize("name", FILE_FACTORIES)
@pytest.mark.parametrize("example_count", [6, pytest.param(40, marks=pytest.mark.slow)])
def test_renditions_meet_any_constraints(name, example_count):
    @settings(max_examples=example_count)
    @given(profile=PROFILES, options=SETTINGS)
    def check_example(profile, options):
        assert_valid_conversion(name, profile, options)

    check_example()


def assert_valid_conversion(name, profile, options):
    try:
        result = convert_file(get_sample_file(name), profile, **options)
    except UnsupportedModalityError:
        is_text_only = profile.vision == "no"
        assert (
            is_text_only
            or not options.get("fit", True)
            or (name == "wav" and not profile.audio_types)
        )
    except (InvalidMediaError, MediaLimitError) as error:
        # These limits always allow some rendition, so only `fit=False` or a selection can cause an
        # error.
        assert not options.get("fit", True) or getattr(error, "reason", "") == "selection"
    else:
        assert (
            result.rendition_set
            == convert_file(get_sample_file(name), profile, **options).rendition_set
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FILE_FACTORIES)
@pytest.mark.slow
def test_corrupt_file_converts_or_raises_foveate_error(name):
    rng, error_count = random.Random(name), 0
    for _ in range(40):
        data = bytearray(get_sample_file(name))
        for _ in range(rng.randint(1, 6)):
            offset = rng.randrange(rng.choice([60, len(data)]))
            data[offset : offset + rng.randint(0, 4)] = rng.randbytes(rng.randint(0, 4))
        attachment = attach(io.BytesIO(data[: rng.choice([None, len(data) // 2])]))
        try:
            assert convert_attachment(
                attachment.data,
                inspect_attachment(attachment),
                RenderConstraints(profile=MULTIMODAL),
            )[1]
        except FoveateError as error:
            assert error.__context__ is None
            error_count += 1
    assert error_count or name == "text"
