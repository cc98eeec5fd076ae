"""Model profiles, generated sample files, and assertions that renditions meet their constraints."""

import csv
import hashlib
import io
import os
import random
import subprocess
import zipfile
import zlib
from dataclasses import dataclass

import pytest
from msgspec.structs import replace
from PIL import Image, ImageDraw

from foveate.core.attachments import MediaRef, Selection
from foveate.core.profile import WEB_IMAGE_TYPES, Profile, Sizing
from foveate.core.renditions import RenderConstraints, RenditionSet, get_base64_size
from foveate.media import attach, convert_attachment, decrypt_pdf, inspect_attachment
from tests.support import SHARED, find_program, get_shared_path

CLAUDE_SIZING = Sizing(long_side=1568, cell=28, max_cells=1568)
TEXT_ONLY = Profile(vendor="test", model="text-only")
VISION = Profile(vendor="test", model="vision", vision="yes", sizing=CLAUDE_SIZING)
MULTIMODAL = replace(
    VISION,
    model="multimodal",
    pdf=True,
    image_types=WEB_IMAGE_TYPES,
    audio_types=("audio/wav", "audio/mpeg", "audio/flac", "audio/ogg"),
    video_types=("video/mp4", "video/webm"),
)
SECRET = "Home at 51.5N 0.12W"
MANIFEST = SHARED / "corpus/MANIFEST.tsv"
CORPUS_ROWS = (
    list(csv.DictReader(MANIFEST.read_text("utf-8").splitlines(), delimiter="\t"))
    if MANIFEST.exists()
    else [{"file": "MANIFEST.tsv"}]
)


def get_corpus_path(name):
    return get_shared_path(f"corpus/{name}")


@dataclass
class ConversionResult:
    ref: MediaRef
    rendition_set: RenditionSet
    blobs: list[bytes]

    @property
    def renditions(self):
        return self.rendition_set.renditions

    @property
    def kinds(self):
        return [rendition.kind for rendition in self.renditions]

    @property
    def codes(self):
        return {change.code for change in self.rendition_set.changes}

    def get_blobs(self, kind):
        return [
            blob
            for blob_kind, blob in zip(self.kinds, self.blobs, strict=True)
            if blob_kind == kind
        ]

    @property
    def text(self):
        return b"".join(self.get_blobs("text")).decode()

    @property
    def images(self):
        return [Image.open(io.BytesIO(blob)) for blob in self.get_blobs("image")]


def convert_file(
    source, profile=VISION, *, pages=None, region=None, name=None, password=None, **settings
):
    """Inspect and convert a file as a run does, and check the result against the constraints."""
    attachment = attach(source, name=name, password=password)
    ref = inspect_attachment(attachment)
    if pages is not None or region:
        ref = replace(ref, selection=Selection(region, pages))
    data = decrypt_pdf(attachment.data, password) if ref.locked else attachment.data
    constraints = RenderConstraints(profile=profile, **settings)
    rendition_set, blobs = convert_attachment(data, ref, constraints)
    result = ConversionResult(
        ref, rendition_set, [blobs[rendition.sha256] for rendition in rendition_set.renditions]
    )
    assert_within_constraints(result, constraints)
    return result


def assert_within_constraints(result, constraints):
    profile, renditions = constraints.profile, result.renditions
    assert renditions
    assert result.kinds.count("image") <= (0 if profile.vision == "no" else profile.max_images)
    assert (
        sum(get_base64_size(rendition.size) for rendition in renditions)
        <= 0.9 * profile.max_request_bytes
    )
    assert sum(rendition.estimate_tokens(profile) for rendition in renditions) <= (
        constraints.max_tokens or 1e18
    )
    assert sum(rendition.pages for rendition in renditions) <= profile.max_pages
    assert sum(rendition.seconds for rendition in renditions) <= (profile.max_audio_seconds or 1e18)
    if result.blobs != [
        blob for blob in result.blobs[:1] if renditions[0].sha256 == result.ref.sha256
    ]:
        assert result.codes or result.ref.selection or result.ref.kind in ("document", "pdf")
    for rendition, blob in zip(renditions, result.blobs, strict=True):
        assert (rendition.size, rendition.sha256) == (len(blob), hashlib.sha256(blob).hexdigest())
        assert rendition.size <= (constraints.max_part_bytes or 1e18)
        if rendition.kind == "text":
            assert blob.decode().strip()
        elif rendition.kind == "image":
            assert_image_within_constraints(rendition, blob, constraints)
        else:
            accepted = (
                profile.audio_types + profile.video_types + ("application/pdf",) * profile.pdf
            )
            assert rendition.media_type in accepted
            assert get_base64_size(rendition.size) <= profile.max_file_bytes


def assert_image_within_constraints(rendition, blob, constraints):
    profile = constraints.profile
    image = Image.open(io.BytesIO(blob))
    assert not image.getexif() and not image.info.keys() & {"xmp", "comment", "photoshop", "mp"}
    assert Image.MIME[image.format] == rendition.media_type in profile.image_types
    assert image.size == (rendition.width, rendition.height)
    assert (
        rendition.size <= constraints.max_image_bytes
        and get_base64_size(rendition.size) <= profile.max_part_bytes
    )
    assert (
        max(image.size) <= profile.max_side
        and rendition.width * rendition.height <= constraints.max_pixels
    )
    if constraints.fit:
        assert profile.min_side <= min(image.size)
        assert max(image.size) <= (profile.many_image_side or 1e18)
        assert image.mode != "CMYK" and image.convert("RGBA").getextrema()[3] == (255, 255)


def encode_image(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def make_noise(width, height, seed=0):
    return Image.frombytes(
        "RGB", (width, height), random.Random(seed).randbytes(width * height * 3)
    )


def make_quadrants(width=120, height=80):
    """Return an image with red, green, blue and yellow quadrants, in reading order."""
    colours = bytes([255, 0, 0, 0, 255, 0, 0, 0, 255, 255, 255, 0])
    return Image.frombytes("RGB", (2, 2), colours).resize((width, height), Image.Resampling.NEAREST)


def is_near(colour, expected):
    return all(abs(a - b) < 24 for a, b in zip(colour, expected, strict=True))


def make_exif(orientation=1):
    tags = Image.Exif()
    tags[0x0112], tags[0x010E] = orientation, SECRET
    tags.get_ifd(0x8825)[1] = "N"
    return tags


def make_tagged_photo():
    return (
        encode_image(make_quadrants(), "JPEG", exif=make_exif(), comment=SECRET) + SECRET.encode()
    )


def make_animation(format="GIF", frames=12, **options):
    images = [Image.new("RGB", (60, 40), (20 * index, 0, 0)) for index in range(frames)]
    return encode_image(images[0], format, save_all=True, append_images=images[1:], **options)


def draw_words(image, box, font, step=24):
    """Draw lines of random words in `box`, and return the words."""
    vocabulary = "order total invoice account search settings report monthly customer status"
    rng, draw, words = random.Random(0), ImageDraw.Draw(image), []
    for y in range(box[1], box[3], step):
        line = [f"{word}{rng.randrange(1000)}" for word in rng.choices(vocabulary.split(), k=4)]
        draw.text((box[0], y), "  ".join(line), fill="black", font=font)
        words += line
    return words


def recognize_words(images):
    """Return the set of words that Tesseract recognizes in `images`."""
    command = [find_program("tesseract"), "-", "-", "--psm", "6"]
    env, words = os.environ | {"OMP_THREAD_LIMIT": "1"}, set()
    for image in images:
        # Tesseract needs larger glyphs. Upscaling adds no detail, so the test stays valid.
        page = encode_image(image.convert("L").resize((image.width * 2, image.height * 2)), "BMP")
        process = subprocess.run(command, input=page, capture_output=True, check=True, env=env)
        words.update(process.stdout.decode().split())
    return words


def make_heic():
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(make_quadrants()).save(buffer := io.BytesIO(), exif=make_exif().tobytes())
    return buffer.getvalue()


def make_svg(body):
    return f'<svg xmlns="http://www.w3.org/2000/svg" width="200" height="100">{body}</svg>'.encode()


def make_pdf(pages, image_data=None, filters=b"/DCTDecode"):
    """Return a PDF with one line of text per entry in `pages`, and an optional 120x80 JPEG."""

    def make_stream(entries, data):
        return b"<<%s/Length %d>>\nstream\n%s\nendstream" % (entries, len(data), data)

    kids = b" ".join(b"%d 0 R" % (5 + 2 * index) for index in range(len(pages)))
    image = b"/Subtype/Image/Width 120/Height 80/ColorSpace/DeviceRGB/BitsPerComponent 8/Filter"
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Count %d/Kids[%s]>>" % (len(pages), kids),
        b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
        make_stream(image + filters, image_data) if image_data else b"null",
    ]
    for text in pages:
        drawing = b"BT/F 12 Tf 72 700 Td(%s)Tj ET " % text.encode()
        objects += [
            b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents %d 0 R" % (len(objects) + 2)
            + b"/Resources<</Font<</F 3 0 R>>/XObject<</I 4 0 R>>>>>>",
            make_stream(b"", drawing + b"600 0 0 400 0 0 cm/I Do" * bool(image_data)),
        ]
    buffer, table = bytearray(b"%PDF-1.4\n"), b"0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(buffer)
        buffer += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    count = len(objects) + 1
    tail = b"xref\n0 %d\n%strailer\n<</Size %d/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF\n"
    return bytes(buffer + tail % (count, table, count, len(buffer)))


def make_zip(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def make_epub(body, image_data=b""):
    return make_zip(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": '<container><rootfiles><rootfile full-path="book.opf"/>'
            "</rootfiles></container>",
            "book.opf": '<package><manifest><item id="a" href="a.xhtml" '
            'media-type="application/xhtml+xml"/><item id="p" href="p.jpg" '
            'media-type="image/jpeg"/></manifest><spine><itemref idref="a"/></spine></package>',
            "a.xhtml": f'<html xmlns="http://www.w3.org/1999/xhtml"><body>{body}</body></html>',
            "p.jpg": image_data,
        }
    )


def make_png_with_declared_size(width, height):
    data = bytearray(encode_image(Image.new("1", (8, 8))))
    data[16:24] = width.to_bytes(4) + height.to_bytes(4)
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    return bytes(data)


def make_audio_video(muxer="mp4", seconds=2, audio_codec="aac", video_codec=None, rotation=0):
    """Return a tagged file whose amplitude encodes the minute and whose frames are quadrants."""
    av = pytest.importorskip("av")
    with av.open(buffer := io.BytesIO(), "w", format=muxer) as file:
        file.metadata.update(title=SECRET, comment=SECRET, location="+51.5000-000.1200/")
        if video_codec:
            video = file.add_stream(video_codec, 2, width=120, height=80)
            video.set_display_rotation(rotation)
        if audio_codec:
            audio = file.add_stream(audio_codec, 8000, layout="mono")
            audio.metadata["title"] = SECRET
        for second in range(seconds):
            for half in range(2 * bool(video_codec)):
                frame = av.VideoFrame.from_image(make_quadrants())
                frame.pts = 2 * second + half
                file.mux(video.encode(frame))
            if audio_codec:
                level = 4000 * (second // 60 % 8 + 1)
                cycle = b"".join(v.to_bytes(2, "little", signed=True) * 10 for v in (level, -level))
                frame = av.AudioFrame("s16", "mono", 8000)
                frame.planes[0].update(cycle * 400)
                frame.sample_rate, frame.pts = 8000, 8000 * second
                file.mux(audio.encode(frame))
        for track in file.streams:
            file.mux(track.encode(None))
    return buffer.getvalue()
