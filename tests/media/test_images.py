"""Conversion of bitmaps and SVG."""

import contextlib
import io
import math

import pybase64
import pytest
from msgspec.structs import replace
from PIL import Image, ImageChops, ImageDraw, ImageFile, ImageOps, PngImagePlugin

from foveate.core.errors import InvalidMediaError, MediaLimitError
from foveate.core.profile import Sizing
from foveate.core.renditions import RenderConstraints
from foveate.media import attach, convert_attachment, inspect_attachment
from foveate.media.converters import svg
from foveate.media.converters.images import Bitmap
from tests.media import samples
from tests.media.samples import (
    MULTIMODAL,
    SECRET,
    TEXT_ONLY,
    VISION,
    convert_file,
    encode_image,
    is_near,
    make_quadrants,
    make_svg,
)


def test_valid_screenshot_is_neither_decoded_nor_copied(monkeypatch):
    data = encode_image(make_quadrants(1280, 800))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    ref = inspect_attachment(attach(data))
    rendition_set, blobs = convert_attachment(data, ref, RenderConstraints(profile=VISION))
    assert blobs[ref.sha256] is data and not rendition_set.changes
    assert rendition_set.renditions[0].box == (0, 0, 1280, 800)


def test_12_megapixel_jpeg_needs_one_reduced_decode_and_one_encode(monkeypatch):
    data = encode_image(samples.make_noise(500, 375).resize((4032, 3024)), "JPEG", quality=90)
    decoded, encoded = [], []
    start, save = ImageFile.ImageFile.load_prepare, Image.Image.save
    monkeypatch.setattr(
        ImageFile.ImageFile, "load_prepare", lambda self: decoded.append(self.size) or start(self)
    )
    monkeypatch.setattr(
        Image.Image, "save", lambda self, *a, **k: encoded.append(self.size) or save(self, *a, **k)
    )
    convert_attachment(data, inspect_attachment(attach(data)), RenderConstraints(profile=VISION))
    assert (decoded, encoded) == ([(1512, 1134)], [(1270, 952)])


def test_opaque_rgba_image_is_unchanged():
    data = encode_image(make_quadrants().convert("RGBA"))
    assert convert_file(data).blobs == [data]


def make_tagged_image(format):
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", SECRET)
    options = {
        "exif": samples.make_exif(),
        "xmp": SECRET.encode(),
        "comment": SECRET,
        "pnginfo": text,
    }
    return encode_image(make_quadrants(), format, **options) + SECRET.encode()


@pytest.mark.parametrize("fit", [True, False])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_metadata_is_removed_without_changing_pixels(format, fit):
    result = convert_file(data := make_tagged_image(format), MULTIMODAL, fit=fit)
    assert SECRET.encode() not in result.blobs[0] and result.codes == {"metadata_removed"}
    assert result.images[0].tobytes() == Image.open(io.BytesIO(data)).tobytes()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF"])
def test_scaled_image_has_no_metadata(format):
    result = convert_file(make_tagged_image(format), replace(VISION, max_side=60))
    assert SECRET.encode() not in result.blobs[0]
    assert "from 120x80 to 60x40" in result.rendition_set.changes[0].message


def test_size_limit_applies_to_base64_size():
    data = encode_image(samples.make_noise(1380, 1380), "JPEG", quality=95, subsampling=0)
    assert 4_000_000 < len(data) < 5 * 2**20
    profile = replace(VISION, sizing=Sizing())
    assert convert_file(data, profile).renditions[0].size < len(data)
    with pytest.raises(MediaLimitError) as raised:
        convert_file(data, profile, fit=False)
    assert raised.value.scope == "image_bytes"


@pytest.mark.parametrize("size", [(1, 1), (1500, 1), (3, 90)])
def test_tiny_image_is_enlarged(size):
    assert "enlarged" in convert_file(encode_image(Image.new("RGB", size))).codes


@pytest.mark.parametrize("format", ["HEIF", "AVIF", "TIFF", "BMP", "WEBP"])
def test_unsupported_formats_are_converted(format):
    result = convert_file(
        data := samples.make_heic() if format == "HEIF" else encode_image(make_quadrants(), format)
    )
    assert "converted" in result.codes and is_near(result.images[0].getpixel((10, 70)), (0, 0, 255))
    with pytest.raises(InvalidMediaError) as raised:
        convert_file(data, fit=False)
    assert raised.value.reason == "unsupported_type"


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_and_regions_are_rotated_upright(format, orientation):
    data = encode_image(make_quadrants(), format, exif=samples.make_exif(orientation))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    full_image = convert_file(data, MULTIMODAL, fit=format == "TIFF").images[0]
    corner = convert_file(data, region=(0.5, 0, 1, 0.5)).images[0]
    assert full_image.size == upright.size == (corner.width * 2, corner.height * 2)
    assert is_near(full_image.getpixel((10, 10)), upright.getpixel((10, 10)))
    assert is_near(corner.getpixel((20, 20)), upright.getpixel((upright.width - 10, 10)))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", [1, 2, 3, 6])
def test_rotation_is_reported(format, orientation):
    exif = samples.make_exif(orientation).tobytes()
    if format == "HEIF":
        heif_file = pytest.importorskip("pillow_heif").from_pillow(make_quadrants())
        heif_file.save(buffer := io.BytesIO(), exif=exif)
        data = buffer.getvalue()
    else:
        data = encode_image(make_quadrants(), format, exif=exif)
    result = convert_file(data)
    is_rotated = not is_near(result.images[0].getpixel((10, 10)), (255, 0, 0))
    assert ("turned" in result.codes) == is_rotated == (orientation != 1)


@pytest.mark.parametrize("colours", [["white"], ["black"], ["grey"], ["white", "black"]])
def test_transparency_is_flattened_on_contrasting_background(colours):
    logo = samples.make_noise(100, 100)
    logo.putalpha(0)
    for index, colour in enumerate(colours):
        ImageDraw.Draw(logo).rectangle((20, 20 + 30 * index, 80, 30 + 30 * index), fill=colour)
    output = convert_file(encode_image(logo)).images[0].convert("L")
    darkest, background = output.crop((0, 0, 100, 15)).getextrema()
    assert darkest == background
    assert all(
        abs(output.getpixel((50, 25 + 30 * i)) - background) > 100 for i in range(len(colours))
    )


@pytest.mark.parametrize("max_value", [4095, 65535])
def test_16_bit_image_retains_its_range(max_value):
    ramp = b"".join((max_value * x // 63).to_bytes(2, "little") for x in range(64)) * 64
    output = convert_file(encode_image(Image.frombytes("I;16", (64, 64), ramp))).images[0]
    assert is_near([output.getpixel((x, 0)) for x in (0, 32, 63)], (0, 128, 255))


def test_non_srgb_colour_profile_is_applied():
    from PIL import ImageCms

    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"@XYZ").replace(b"bXYZ", b"rXYZ").replace(b"@XYZ", b"bXYZ")
    assert is_near(
        convert_file(encode_image(make_quadrants(), icc_profile=swapped))
        .images[0]
        .getpixel((0, 0)),
        (0, 0, 255),
    )
    assert not convert_file(encode_image(make_quadrants(), icc_profile=srgb)).codes


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_animation_is_sampled_from_first_frame_to_last(format):
    data = samples.make_animation(format)
    result = convert_file(data)
    assert [result.renditions[i].label for i in (0, -1)] == ["frame 1 of 12", "frame 12 of 12"]
    assert (
        is_near(result.images[-1].getpixel((5, 5)), (220, 0, 0))
        and not result.rendition_set.omitted
    )
    assert is_near(convert_file(data, pages=(6,)).images[0].getpixel((5, 5)), (100, 0, 0))
    with pytest.raises(InvalidMediaError) as raised:
        convert_file(data, allow_animated=False)
    assert raised.value.reason == "animated"


def test_omitted_tiff_pages_are_reported_and_selectable():
    data, profile = samples.make_animation("TIFF"), replace(VISION, max_images=10)
    assert convert_file(data, profile).rendition_set.omitted == "pages 11 to 12"
    assert convert_file(data, profile, pages=(11, 12)).renditions[1].label == "page 12 of 12"


def test_slices_overlap_cover_the_image_and_are_selectable():
    result = convert_file(data := encode_image(Image.new("L", (1280, 20000)), compress_level=1))
    boxes = [rendition.box for rendition in result.renditions]
    assert boxes[0][1] == 0 and boxes[-1][3] == 20000 and not result.rendition_set.omitted
    assert all(above[3] - below[1] >= 48 for above, below in zip(boxes, boxes[1:], strict=False))  # noqa: RUF007

    limited_profile = replace(VISION, max_images=10)
    assert convert_file(data, limited_profile).rendition_set.omitted.startswith(
        f"pages 11 to {len(boxes)}"
    )
    assert convert_file(data, limited_profile, pages=(11,)).renditions == (result.renditions[10],)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_108_megapixel_photo_is_downscaled():
    assert (
        convert_file(encode_image(Image.new("L", (12000, 9000)), "JPEG")).renditions[0].width
        == 1270
    )


@pytest.mark.parametrize("system_fonts", [True, False])
@pytest.mark.slow
def test_svg_text_is_rendered(system_fonts, monkeypatch):
    if not system_fonts:
        monkeypatch.setattr(svg, "_find_system_font_family", lambda: None)
        fonts = svg._provide_font_options

        @contextlib.contextmanager
        def provide_bundled_font_only():
            with fonts() as options:
                yield options | {"skip_system_fonts": True}

        monkeypatch.setattr(svg, "_provide_font_options", provide_bundled_font_only)
    label = '<foreignObject y="60" width="200" height="30"><p>Payment</p></foreignObject>'
    data = make_svg(f'<text x="20" y="40" font-family="Missing Font">Invoice</text>{label}')
    assert convert_file(data, TEXT_ONLY).text == data.decode()
    assert samples.recognize_words(convert_file(data).images) == {"Invoice", "Payment"}


def test_svg_renders_inline_images_but_not_local_files(tmp_path, monkeypatch):
    red = encode_image(Image.new("RGB", (9, 9), "red"))
    monkeypatch.chdir(tmp_path)
    for name in ("red.png", "#red.png"):
        (tmp_path / name).write_bytes(red)

    def get_centre_pixel(element, link):
        markup = f'<{element} href="{link}" width="200" height="100"/>'
        if element == "feImage":
            box = '<rect width="200" height="100" filter="url(#f)"/>'
            markup = f'<filter id="f">{markup}</filter>{box}'
        return convert_file(make_svg(markup)).images[0].getpixel((512, 256))

    for element in ("image", "feImage"):
        assert get_centre_pixel(
            element, "data:image/png;base64," + pybase64.b64encode_as_string(red)
        ) == (
            255,
            0,
            0,
        )
        for link in (tmp_path / "red.png", "red.png", "#red.png"):
            assert get_centre_pixel(element, link) != (255, 0, 0)


@pytest.mark.parametrize("size", [(4032, 3024), (4001, 2999)])
@pytest.mark.parametrize(("mode", "progressive"), [("RGB", False), ("RGB", True), ("L", False)])
def test_jpeg_decoded_at_three_eighths_has_the_same_geometry(size, mode, progressive):
    image = Image.new(mode, size, "white")
    image.paste("black", (size[0] - 400, size[1] - 400, size[0] - 100, size[1] - 100))
    image.save(buffer := io.BytesIO(), "JPEG", progressive=progressive)
    bitmap = Bitmap(buffer.getvalue())
    resized = bitmap.crop_and_resize((0, 0, *size), (1270, 952))
    assert bitmap.decode_pixels().width == math.ceil(size[0] * 3 / 8)
    expected = image.resize((1270, 952), Image.Resampling.HAMMING)
    assert ImageChops.difference(resized, expected).convert("L").getextrema()[1] < 64
