"""Conversion of audio and video."""

import array
import io

import pytest
from msgspec.structs import replace

from foveate.core.errors import UnsupportedModalityError
from foveate.media import attach, decode_pcm, extract_audio, inspect_attachment
from tests.media.samples import (
    MULTIMODAL,
    SECRET,
    TEXT_ONLY,
    VISION,
    convert_file,
    is_near,
    make_audio_video,
)

av = pytest.importorskip("av")
VISION_AND_AUDIO = replace(VISION, audio_types=("audio/wav", "audio/mpeg"))


def get_mean_amplitude(data):
    samples = array.array("f", decode_pcm(data))
    return sum(map(abs, samples)) / len(samples) * 32768


def test_m4a_is_transcoded_or_rejected():
    m4a = make_audio_video("ipod")
    assert inspect_attachment(attach(m4a, media_type="audio/x-m4a")).media_type == "audio/mp4"
    result = convert_file(m4a, VISION_AND_AUDIO)
    assert (
        result.renditions[0].media_type == "audio/mpeg"
        and get_mean_amplitude(result.blobs[0]) > 3000
    )
    for options in ({"profile": VISION}, {"profile": VISION_AND_AUDIO, "fit": False}):
        with pytest.raises(UnsupportedModalityError) as raised:
            convert_file(m4a, **options)
        assert raised.value.modality == "audio"


@pytest.mark.parametrize("fit", [True, False])
@pytest.mark.parametrize(
    ("muxer", "audio_codec", "video_codec"),
    [
        ("wav", "pcm_s16le", None),
        ("mp3", "libmp3lame", None),
        ("flac", "flac", None),
        ("ogg", "libopus", None),
        ("mp4", "aac", "libx264"),
        ("webm", "libopus", "libvpx"),
    ],
)
def test_native_audio_and_video_lose_tags_and_retain_audio(muxer, audio_codec, video_codec, fit):
    data = make_audio_video(muxer, audio_codec=audio_codec, video_codec=video_codec)
    assert SECRET.encode() in data
    (blob,) = convert_file(data, MULTIMODAL, fit=fit).blobs
    assert not any(
        marker in blob for marker in (SECRET.encode(), b"loci", b"+51.5", b"x264 - core")
    )
    assert get_mean_amplitude(blob) == pytest.approx(get_mean_amplitude(data), rel=0.1)
    assert inspect_attachment(attach(blob)).seconds == pytest.approx(2, abs=0.3)


def test_rotated_video_is_upright_as_frames_and_after_remuxing():
    data = make_audio_video("mov", video_codec="libx264", rotation=-90)
    native = convert_file(data, MULTIMODAL)
    assert native.renditions[0].media_type == "video/mp4"
    for result in (convert_file(data), convert_file(native.blobs[0])):
        assert (result.ref.width, result.ref.height) == result.images[0].size == (80, 120)
        assert is_near(result.images[0].getpixel((70, 10)), (255, 0, 0))
        assert "turned" in result.codes


def test_video_representation_matches_model_capabilities():
    data = make_audio_video(video_codec="libx264")
    frames_only = convert_file(data)
    assert (
        frames_only.rendition_set.audio_omitted
        and frames_only.renditions[0].label == "frame at 0:00.0"
    )
    frames_and_audio = convert_file(data, VISION_AND_AUDIO)
    assert (
        set(frames_and_audio.kinds) == {"audio", "image"}
        and not frames_and_audio.rendition_set.audio_omitted
    )
    assert convert_file(data, replace(VISION_AND_AUDIO, vision="no")).kinds == ["audio"]
    with pytest.raises(UnsupportedModalityError):
        convert_file(data, TEXT_ONLY)
    track = extract_audio(data, frames_only.ref)
    assert get_mean_amplitude(track) > 3000 and SECRET.encode() not in track


@pytest.mark.parametrize("muxer", ["matroska", "avi", "flv", "mpegts"])
def test_other_containers_are_sent_as_frames_and_audio(muxer):
    result = convert_file(make_audio_video(muxer, video_codec="libx264"), VISION_AND_AUDIO)
    assert set(result.kinds) == {"audio", "image"} and SECRET.encode() not in b"".join(result.blobs)


def test_long_silent_video_is_sampled_from_start_to_end():
    result = convert_file(
        data := make_audio_video(seconds=200, audio_codec=None, video_codec="libx264")
    )
    assert len(result.renditions) == 20 and result.renditions[-1].label == "frame at 3:19.5"
    assert not result.rendition_set.audio_omitted and extract_audio(data, result.ref) is None
    assert convert_file(data, pages=(2,)).renditions[0].label == "frame at 1:00.0"


@pytest.mark.parametrize("accepted", ["audio/wav", "audio/mpeg", "audio/flac"])
def test_omitted_minutes_are_reported_and_selectable(accepted):
    data = make_audio_video("flac", seconds=150, audio_codec="flac")
    profile = replace(TEXT_ONLY, audio_types=(accepted,), max_audio_seconds=100)
    assert (
        convert_file(data, profile).rendition_set.omitted == "pages 2 to 3 (a page is 60 seconds)"
    )
    (last,) = convert_file(data, profile, pages=(3,)).blobs
    assert get_mean_amplitude(last) == pytest.approx(12000, rel=0.15)
    with av.open(io.BytesIO(last)) as file:
        assert file.duration / 1e6 == pytest.approx(30, abs=0.2)
