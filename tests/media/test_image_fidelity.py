"""Deep, floating-point, HDR, raw and very large images."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from foveate import MediaPolicy, attach, prepare_content
from foveate.core.errors import InvalidMediaError
from tests.media.samples import (
    MULTIMODAL,
    SECRET,
    convert_file,
    encode_image,
    is_near,
    make_exif,
    make_quadrants,
)

CASES = Path(__file__).parent / "cases"
RAMP = np.tile(np.linspace(0, 1, 64), (48, 1))
RED, GREEN, BLUE, YELLOW, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0), (255,) * 3
# BT.709 red and green, white and 18% grey, at reference white in BT.2020 (ITU-R BT.2111).
HDR_SIGNALS = {
    16: [(0.5315, 0.3267, 0.2193), (0.4671, 0.5719, 0.347), (0.5807,) * 3, (0.4106,) * 3],
    18: [(0.7085, 0.2665, 0.1298), (0.5249, 0.7444, 0.2719), (0.75,) * 3, (0.4357,) * 3],
}


def make_tiff(samples, **options):
    tifffile.imwrite(buffer := io.BytesIO(), samples, **options)
    return buffer.getvalue()


def get_row(result, columns=(0, 32, 63)):
    return [result.images[0].convert("L").getpixel((x, 20)) for x in columns]


def get_quadrant_colours(image):
    return list(
        np.asarray(image.convert("RGB").resize((2, 2), Image.NEAREST)).reshape(4, 3).tolist()
    )


def assert_colours(image, expected):
    actual = get_quadrant_colours(image)
    assert all(map(is_near, actual, expected)), actual


@pytest.mark.parametrize("name", ["tiff_float_nan", "tiff_rgb_12_bit", "tiff_float64"])
def test_deep_tiff_case_is_a_gradient(name):
    result = convert_file(CASES / f"{name}.tif")
    assert is_near(get_row(result, (1, 64, 127)), (0, 128, 255)) and "tone_mapped" in result.codes


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("compression", [None, "zlib", "lzw"])
@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("int8", -100, 100),
        ("uint16", 29_000, 30_000),
        ("int16", -400, 8000),
        ("uint32", 0, 4e9),
        ("float16", 0, 1),
        ("float32", 1000, 1010),
        ("float64", -1e-9, 1e-9),
    ],
)
def test_grey_samples_are_scaled_by_their_range(dtype, low, high, compression, byteorder):
    if compression == "lzw":
        pytest.importorskip("imagecodecs")
    samples = (low + RAMP * (high - low)).astype(dtype)
    data = make_tiff(samples, compression=compression, byteorder=byteorder)
    assert is_near(get_row(convert_file(data)), (0, 128, 255))


@pytest.mark.parametrize(
    ("dtype", "value", "is_declared"),
    [
        ("float32", np.nan, False),
        ("float32", -np.inf, False),
        ("float32", -3.4e38, False),
        ("float32", -9999, False),
        ("float32", -999.9, True),
        ("int16", -32768, False),
        ("uint16", 65535, True),
    ],
)
def test_no_data_does_not_affect_the_range(dtype, value, is_declared):
    samples = (100 + RAMP * 500).astype(dtype)
    samples[:10] = value
    tags = [(42113, "s", 0, str(value), True)] * is_declared
    result = convert_file(make_tiff(samples, extratags=tags))
    assert is_near(get_row(result), (0, 128, 255)) and result.images[0].getpixel((63, 0)) == 0
    assert "from 100 to 600" in str(result.rendition_set.changes)


def test_hot_pixel_does_not_darken_the_image():
    samples = (RAMP * 1023).astype("uint16")
    samples[0, 0] = 65535
    assert is_near(get_row(convert_file(make_tiff(samples))), (0, 128, 255))


def test_min_is_white_samples_are_inverted():
    data = make_tiff((RAMP * 65535).astype("uint16"), photometric="miniswhite")
    assert is_near(get_row(convert_file(data)), (255, 128, 0))


@pytest.mark.parametrize("layout", ["contig", "separate", "png"])
@pytest.mark.parametrize("maximum", [1023, 4095, 65535])
@pytest.mark.parametrize("has_alpha", [False, True])
def test_deep_colour_is_scaled_without_banding(layout, maximum, has_alpha):
    bands = [RAMP * maximum] * 3 + [np.full_like(RAMP, 65535)] * has_alpha
    samples = np.stack(bands, 0 if layout == "separate" else -1).astype("uint16")
    if layout == "png":
        data = pytest.importorskip("imagecodecs").png_encode(samples)
    else:
        data = make_tiff(samples, photometric="rgb", planarconfig=layout)
    assert get_row(convert_file(data), range(64)) == pytest.approx(RAMP[0] * 255, abs=1.5)


@pytest.mark.parametrize("format", ["png", "jpeg2k", "ppm"])
def test_12_bit_data_in_other_16_bit_formats_is_scaled(format):
    ramp, codecs = (RAMP * 4095).astype("uint16"), pytest.importorskip("imagecodecs")
    data = {
        "png": codecs.png_encode(np.dstack([ramp, np.full_like(ramp, 65535)])),
        "jpeg2k": codecs.jpeg2k_encode(np.dstack([ramp] * 3)),
        "ppm": b"P6\n64 48\n65535\n" + np.dstack([ramp] * 3).astype(">u2").tobytes(),
    }[format]
    assert get_row(convert_file(data), range(64)) == pytest.approx(RAMP[0] * 255, abs=4)


@pytest.mark.parametrize("compression", ["jpeg", "webp", "zstd", "jpeg2000", "jpegxl"])
def test_tiff_compressions_are_decoded(compression):
    pytest.importorskip("imagecodecs")
    data = make_tiff(np.asarray(make_quadrants()), compression=compression)
    assert_colours(convert_file(data).images[0], [RED, GREEN, BLUE, YELLOW])


def test_lossless_jpeg_is_reencoded():
    data = pytest.importorskip("imagecodecs").jpeg8_encode(
        np.asarray(make_quadrants()), lossless=True
    )
    result = convert_file(data)
    assert b"\xff\xc3" in data and b"\xff\xc0" in result.blobs[0]
    assert_colours(result.images[0], [RED, GREEN, BLUE, YELLOW])


def test_omitted_bands_are_reported_to_model_and_caller():
    samples = np.stack([RAMP] * 6, -1).astype("float32")
    result = convert_file(make_tiff(samples, photometric="minisblack", planarconfig="contig"))
    assert "unconverted" in result.codes and "3 of its 6 bands" in result.renditions[0].label


def test_tiff_pages_may_differ_in_type_and_exclude_thumbnails():
    with tifffile.TiffWriter(buffer := io.BytesIO()) as writer:
        writer.write(np.zeros((8, 8), "uint8"), subfiletype=1)
        writer.write(RAMP)
        writer.write(np.asarray(make_quadrants()), extratags=[(274, "H", 1, 6, True)])
        writer.write((RAMP * 4095).astype("uint16"))
    result = convert_file(buffer.getvalue())
    assert [image.size for image in result.images] == [(64, 48), (80, 120), (64, 48)]
    assert_colours(result.images[1], [BLUE, RED, YELLOW, GREEN])


def make_hdr_image(format, transfer):
    signal = np.array(HDR_SIGNALS[transfer]).reshape(2, 2, 3).repeat(32, 0).repeat(32, 1)
    image = Image.fromarray(np.rint(signal * 255).astype("uint8"))
    if format == "png":
        data, chunk = encode_image(image), b"cICP" + bytes([9, transfer, 0, 1])
        return data[:33] + struct.pack(">I8sI", 4, chunk, zlib.crc32(chunk)) + data[33:]
    if format == "heic":
        options = {"color_primaries": 9, "transfer_characteristics": transfer, "quality": 95}
        heif = pytest.importorskip("pillow_heif").from_pillow(image)
        heif.save(buffer := io.BytesIO(), matrix_coefficients=9, full_range_flag=1, **options)
        return buffer.getvalue()
    codecs = pytest.importorskip("imagecodecs")
    if format == "jxl":  # cjxl encoded the same signals, since imagecodecs cannot declare HDR.
        return CASES / f"photo_{'pq' if transfer == 16 else 'hlg'}.jxl"
    samples = np.rint(signal * 1023).astype("uint16")
    return codecs.avif_encode(samples, bitspersample=10, primaries=9, transfer=transfer)


@pytest.mark.parametrize("format", ["png", "heic", "avif", "jxl"])
@pytest.mark.parametrize("transfer", HDR_SIGNALS)
def test_hdr_photo_is_tone_mapped(format, transfer):
    result = convert_file(make_hdr_image(format, transfer), MULTIMODAL)
    assert_colours(result.images[0], [RED, GREEN, WHITE, (118,) * 3])
    assert "tone_mapped" in result.codes


def test_hdr_highlights_remain_distinct():
    from foveate.media.colour_encoding import PQ, ColourEncoding
    from foveate.media.dynamic_range import tone_map

    # 20, 100, 203, 400 and 1,000 nits.
    image = Image.frombytes("L", (5, 1), bytes([91, 130, 148, 166, 192]))
    levels = list(tone_map(image, ColourEncoding(9, PQ)).convert("L").tobytes())
    assert levels[0] == pytest.approx(88, abs=2) and levels[-1] == 255 and min(np.diff(levels)) > 4


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA"])
@pytest.mark.parametrize("frame_count", [1, 3])
def test_jpeg_xl_is_decoded(mode, frame_count):
    codecs = pytest.importorskip("imagecodecs")
    samples = np.asarray(source := make_quadrants(130, 70).convert(mode))
    if frame_count > 1:
        samples = np.stack([samples.reshape(70, 130, -1)] * frame_count)
    result = convert_file(codecs.jpegxl_encode(samples, effort=1))
    assert [image.size for image in result.images] == [(130, 70)] * frame_count
    assert_colours(result.images[-1], get_quadrant_colours(source))


def test_rotated_jpeg_xl_is_reported():
    codecs = pytest.importorskip("imagecodecs")
    for orientation, size in {1: (120, 80), 6: (80, 120)}.items():
        jpeg = encode_image(make_quadrants(), "JPEG", exif=make_exif(orientation))
        result = convert_file(codecs.jpegxl_encode_jpeg(jpeg))
        assert (result.images[0].size, "turned" in result.codes) == (size, orientation == 6)


def test_jpeg_xl_and_dng_cases_have_their_full_size():
    pytest.importorskip("rawpy")
    assert convert_file(CASES / "photo.jxl").images[0].size == (400, 120)
    result = convert_file(CASES / "raw_with_thumbnail.dng")
    assert (result.ref.width, result.ref.height) == (1600, 1200)
    assert result.images[0].width > 1200 and "thumbnail_only" not in result.codes


@pytest.mark.parametrize("format", ["JPEG2000", "PPM"])
def test_other_pillow_formats_are_converted(format):
    result = convert_file(encode_image(make_quadrants(), format))
    assert_colours(result.images[0], [RED, GREEN, BLUE, YELLOW])


def make_dng(compression=None, orientation=1):
    pytest.importorskip("rawpy")
    colours = np.asarray(make_quadrants(240, 160)).astype("uint16") * 16
    mosaic = colours[..., 1].copy()
    mosaic[::2, ::2], mosaic[1::2, 1::2] = colours[::2, ::2, 0], colours[1::2, 1::2, 2]
    camera_tags = [
        (274, "H", 1, orientation, True),
        (50706, "B", 4, (1, 4, 0, 0), True),
        (50708, "s", 0, "Example", True),
        (50728, "2I", 3, (1, 1) * 3, True),
    ]
    sensor_tags = [
        (33421, "H", 2, (2, 2), True),
        (33422, "B", 4, (0, 1, 1, 2), True),
        (50717, "H", 1, 4080, True),
    ]
    with tifffile.TiffWriter(buffer := io.BytesIO()) as writer:
        thumbnail = np.asarray(make_quadrants(60, 40))
        writer.write(thumbnail, subfiletype=1, subifds=1, extratags=camera_tags, description=SECRET)
        writer.write(mosaic, photometric="cfa", compression=compression, extratags=sensor_tags)
    return buffer.getvalue()


@pytest.mark.parametrize("compression", [None, "zlib", "jpegxl"])
def test_dng_sensor_data_is_developed_upright(compression):
    result = convert_file(make_dng(compression, orientation=6))
    assert result.images[0].size == (160, 240) and SECRET.encode() not in result.blobs[0]
    assert_colours(result.images[0], [BLUE, RED, YELLOW, GREEN])


def set_compression(data, old, new):
    return data.replace(*(struct.pack("<HHIH", 259, 3, 1, code) for code in (old, new)))


def test_thumbnail_of_undecodable_raw_is_reported():
    result = convert_file(set_compression(make_dng("zlib", orientation=6), 8, 9))
    assert result.images[0].size == (40, 60) and "thumbnail_only" in result.codes
    assert result.renditions[0].label == "thumbnail only"


JPEG = encode_image(make_quadrants(), "JPEG")
UNSUPPORTED_FILES = {
    "PSD": b"8BPS\0\x01" + bytes(40),
    "OpenEXR": b"v/1\x01\x02" + bytes(40),
    "DICOM": bytes(128) + b"DICM\x02\0\0\0",
    "QOI": encode_image(make_quadrants(), "QOI"),
    "DDS": encode_image(make_quadrants(), "DDS"),
    "PCX": encode_image(make_quadrants(), "PCX"),
    "MIDI": b"MThd\0\0\0\x06" + bytes(40),
    "12-bit JPEG": JPEG.replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"),
    "JPEG-LS": JPEG.replace(b"\xff\xc0\0\x11", b"\xff\xf7\0\x11"),
    "JBIG": set_compression(make_tiff(RAMP), 1, 34661),
}


@pytest.mark.parametrize("name", UNSUPPORTED_FILES)
def test_unsupported_format_is_named(name):
    with pytest.raises(InvalidMediaError, match=name) as raised:
        convert_file(UNSUPPORTED_FILES[name])
    assert raised.value.reason == "unsupported_type"


@pytest.mark.filterwarnings("error")
def test_200_megapixel_jpeg_does_not_change_pillow_limit():
    limit = Image.MAX_IMAGE_PIXELS
    (image := Image.new("L", (16320, 12240))).paste(255, (8160, 0, 16320, 12240))
    result = convert_file(encode_image(image, "JPEG"))
    assert result.ref.width == 16320 and get_row(result, (600, 670)) == [0, 255]
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.slow
async def test_48_megapixel_avif_is_converted():
    data = encode_image(Image.new("L", (8000, 6000)), "AVIF", speed=10)
    prepared = await prepare_content([attach(data)], model="anthropic:claude-sonnet-4-6")
    assert "from 8000x6000" in str(prepared.notices)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["JPEG", "HEIF"])
async def test_200_megapixel_photo_fits_default_worker_limits(format):
    image = make_quadrants(16320, 12240)
    if format == "JPEG":
        data = encode_image(image, format)
    else:
        heif = pytest.importorskip("pillow_heif").from_pillow(image)
        heif.save(buffer := io.BytesIO(), tile_size=512, enc_params={"preset": "ultrafast"})
        data = buffer.getvalue()
    prepared = await prepare_content(
        [attach(data)], model="anthropic:claude-sonnet-4-6", media=MediaPolicy()
    )
    assert "from 16320x12240" in str(prepared.notices)
