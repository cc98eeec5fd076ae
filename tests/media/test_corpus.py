"""Inspection and conversion of real files from the public corpus."""

import io

import pytest
from PIL import Image, ImageChops, ImageStat

from foveate.core.errors import InvalidMediaError
from foveate.media import attach, decrypt_pdf, inspect_attachment
from tests.media.samples import CORPUS_ROWS, MULTIMODAL, TEXT_ONLY, convert_file, get_corpus_path


@pytest.mark.parametrize("row", CORPUS_ROWS, ids=lambda row: row["file"])
@pytest.mark.slow
def test_corpus_file_has_expected_properties_and_converts_deterministically(row):
    path = get_corpus_path(row["file"])
    if row["expect"] != "accept":
        with pytest.raises(InvalidMediaError) as raised:
            inspect_attachment(attach(path))
        assert raised.value.reason == "locked"
        return
    family = row["kind"].partition("/")[0]
    ref = (result := convert_file(path, MULTIMODAL)).ref
    assert result.rendition_set.omitted is None
    assert result.rendition_set == convert_file(path, MULTIMODAL).rendition_set
    assert ref.kind == {"text": "document"}.get(family, family)
    assert type(attach(path)).__name__ == {"image": "Image", "audio": "Audio"}.get(family, "File")
    if row["width"]:
        assert (ref.width, ref.height) == (int(row["width"]), int(row["height"]))
    if ref.kind != "document":
        count = float(row["frames_pages_seconds"])
        assert (ref.seconds or ref.pages or 1) == pytest.approx(count, abs=0.05)


@pytest.mark.parametrize("orientation", [0, *range(2, 9)])
def test_exif_orientations_produce_the_same_image(orientation):
    first, other = (
        convert_file(get_corpus_path(f"orient-{n}.jpg")).images[0] for n in (1, orientation)
    )
    assert ImageStat.Stat(ImageChops.difference(first, other).convert("L")).mean[0] < 6


@pytest.mark.parametrize("name", ["gainmap-adobe.jpg", "gps-nikon.jpg", "stereo.mpo", "london.jpg"])
def test_valid_photo_retains_pixels_and_loses_trailing_data(name):
    result = convert_file(get_corpus_path(name))
    assert result.images[0].tobytes() == Image.open(get_corpus_path(name)).tobytes()
    assert result.blobs[0].count(b"\xff\xd8\xff") == 1 and result.blobs[0].endswith(b"\xff\xd9")


def test_encrypted_pdf_requires_its_password():
    path = get_corpus_path("locked-password.pdf")
    with pytest.raises(InvalidMediaError) as raised:
        convert_file(path, password="wrong")
    assert raised.value.reason == "locked" and raised.value.__context__ is None
    result = convert_file(path, MULTIMODAL, password="openpassword")
    assert result.ref.locked and result.kinds == ["pdf"] and b"/Encrypt" not in result.blobs[0]
    assert "Lorem ipsum" in convert_file(path, TEXT_ONLY, password="openpassword").text
    assert len({decrypt_pdf(path.read_bytes(), "openpassword") for _ in range(2)}) == 1


def test_pdf_with_owner_password_is_sent_decrypted():
    result = convert_file(get_corpus_path("locked-owner.pdf"), MULTIMODAL, fit=False)
    assert not result.ref.locked and b"/Encrypt" not in result.blobs[0]
    assert (
        convert_file(result.blobs[0], TEXT_ONLY).text
        == convert_file(get_corpus_path("locked-owner.pdf"), TEXT_ONLY).text
    )


def test_cover_art_is_not_sent():
    av = pytest.importorskip("av")
    result = convert_file(get_corpus_path("cover-art.flac"), MULTIMODAL)
    with av.open(io.BytesIO(result.blobs[0])) as file:
        assert [stream.type for stream in file.streams] == ["audio"]
