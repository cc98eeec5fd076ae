"""Audio tracks and channels, streams after tags or padding, AV1 and HDR video."""

import io
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from foveate.media import decode_pcm, extract_audio
from tests.media.samples import (
    MULTIMODAL,
    SECRET,
    VISION,
    convert_file,
    is_near,
    make_audio_video,
    make_quadrants,
)

av = pytest.importorskip("av")
CASES = Path(__file__).parent / "cases"
RATE = 16_000


def make_tone(frequency, seconds=2):
    return 0.3 * np.sin(2 * np.pi * frequency * np.arange(RATE * seconds) / RATE)


def make_tracks(tracks, muxer="mp4", codec="aac", video_codec=None, delay=0):
    """Return a file with `tracks`, each a list of channels. Later tracks start at `delay`."""
    with av.open(buffer := io.BytesIO(), "w", format=muxer) as file:
        video = video_codec and file.add_stream(video_codec, 1, width=120, height=80)
        layouts = [{1: "mono", 2: "stereo", 6: "5.1"}[len(channels)] for channels in tracks]
        streams = [file.add_stream(codec, RATE, layout=layout) for layout in layouts]
        if video:
            file.mux(video.encode(av.VideoFrame.from_image(make_quadrants())) + video.encode(None))
        for index, (stream, channels) in enumerate(zip(streams, tracks, strict=True)):
            frame = av.AudioFrame.from_ndarray(np.array(channels, "f4"), "fltp", layouts[index])
            frame.sample_rate, frame.pts = RATE, delay * RATE * bool(index)
            file.mux(stream.encode(frame) + stream.encode(None))
    return buffer.getvalue()


def find_tones(data, start=0.5, rate=RATE):
    """Return the frequencies, to 20 Hz, that are audible in half a second from `start`."""
    samples = np.frombuffer(decode_pcm(data, rate), "f4")[int(start * rate) :][: rate // 2]
    amplitudes = np.abs(np.fft.rfft(samples)) / len(samples) * 2
    return {int(round(index / 10) * 20) for index in np.flatnonzero(amplitudes > 0.06)}


def test_inverted_channel_case_retains_its_tone():
    assert find_tones(convert_file(CASES / "audio_inverted_channel.m4a", MULTIMODAL).blobs[0]) == {
        440
    }


@pytest.mark.parametrize(("muxer", "codec"), [("wav", "pcm_s16le"), ("flac", "flac")])
def test_native_audio_is_mixed_only_if_the_vendor_would_cancel_it(muxer, codec):
    tone = make_tone(440)
    for right, media_type in ((tone, f"audio/{muxer}"), (-0.9 * tone, "audio/mpeg")):
        result = convert_file(make_tracks([[tone, right]], muxer, codec), MULTIMODAL)
        assert result.renditions[0].media_type == media_type
        assert find_tones(result.blobs[0]) == {440}


def test_polarity_may_change_within_a_track():
    tone = make_tone(440, 4)
    data = make_tracks([[tone, tone * np.repeat([1, -1, 1, -1], RATE)]], "flac", "flac")
    assert all(find_tones(data, start + 0.25) == {440} for start in range(4))


def test_every_surround_channel_is_in_the_downmix():
    frequencies = [200, 400, 600, 100, 800, 1000]
    data = make_tracks([[make_tone(frequency) for frequency in frequencies]], "flac", "flac")
    assert find_tones(data) == set(frequencies)


def test_every_audio_track_is_sent_with_a_label():
    result = convert_file(path := CASES / "audio_two_tracks.m4a", MULTIMODAL)
    assert [find_tones(blob) for blob in result.blobs] == [{440}, {1000}]
    assert result.renditions[1].label == "audio track 2 of 2"
    assert find_tones(extract_audio(path.read_bytes(), result.ref)) == {440, 1000}


def test_mixed_tracks_stay_synchronized():
    data = make_tracks([[make_tone(440)], [make_tone(1000)]], "matroska", "flac", delay=1)
    assert [find_tones(data, start) for start in (0.2, 1.2, 2.2)] == [{440}, {440, 1000}, {1000}]


def test_video_retains_every_audio_track():
    data = make_tracks([[make_tone(440)], [make_tone(1000)]], video_codec="libx264")
    native = convert_file(data, MULTIMODAL)
    assert native.kinds == ["video", "audio"]
    assert [find_tones(blob) for blob in native.blobs] == [{440, 1000}, {1000}]
    as_frames = convert_file(data, replace(MULTIMODAL, video_types=()))
    assert [find_tones(blob) for blob in as_frames.get_blobs("audio")] == [{440}, {1000}]


def test_track_without_decoder_is_reported_to_model_and_caller():
    data = make_tracks([[make_tone(440)], [make_tone(1000)]], "matroska", "flac")
    result = convert_file(data.replace(b"A_FLAC", b"A_NONE", 1), MULTIMODAL)
    assert "1 audio track" in result.text and "unconverted" in result.codes
    assert [find_tones(blob) for blob in result.get_blobs("audio")] == [{1000}]


ID3_TAG = b"ID3\x03\0\0\0\0\x7f\x7f" + SECRET.encode().ljust(2**14 - 1, b"\0")
PREFIXES = {
    "tag": ID3_TAG,
    "two tags": ID3_TAG * 2,
    "tag and padding": ID3_TAG + bytes(5000),
    "padding": bytes(700),
}


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize(
    ("muxer", "codec", "subtype"),
    [("mp3", "libmp3lame", "mpeg"), ("adts", "aac", "aac"), ("flac", "flac", "flac")],
)
def test_stream_after_tag_or_padding_is_identified(muxer, codec, subtype, prefix):
    result = convert_file(
        PREFIXES[prefix] + make_tracks([[make_tone(440)]], muxer, codec), MULTIMODAL
    )
    assert result.ref.media_type == f"audio/{subtype}"
    assert result.ref.seconds == pytest.approx(2, abs=0.2)
    assert find_tones(result.blobs[0]) == {440} and SECRET.encode() not in result.blobs[0]


@pytest.mark.parametrize("prefix", [b"", ID3_TAG], ids=["untagged", "tagged"])
@pytest.mark.parametrize(
    ("muxer", "codec", "subtype"), [("mp3", "libmp3lame", "mpeg"), ("adts", "aac", "aac")]
)
def test_stream_that_starts_within_a_frame_is_identified(muxer, codec, subtype, prefix):
    data = prefix + make_tracks([[make_tone(440, 8)]], muxer, codec)[1001:]
    result = convert_file(data, MULTIMODAL, name="radio.mp3")
    assert result.ref.media_type == f"audio/{subtype}" and find_tones(result.blobs[0]) == {440}


def test_flac_with_id3_case_has_two_seconds():
    result = convert_file(CASES / "audio_flac_with_id3.flac", MULTIMODAL)
    assert len(decode_pcm(result.blobs[0])) / 4 / RATE == result.ref.seconds == 2


def test_av1_is_remuxed():
    result = convert_file(CASES / "video_av1.mp4", MULTIMODAL)
    assert result.kinds == ["video"]
    assert convert_file(result.blobs[0]).blobs == convert_file(CASES / "video_av1.mp4").blobs


def test_matroska_is_remuxed_to_a_container_that_allows_its_codecs():
    data = make_audio_video("matroska", audio_codec="libopus", video_codec="libvpx")
    assert convert_file(data, MULTIMODAL).renditions[0].media_type == "video/webm"


@pytest.mark.parametrize("is_remuxed", [False, True])
def test_hdr_video_frames_are_tone_mapped(is_remuxed):
    path = CASES / "video_hdr_pq.mp4"
    result = convert_file(convert_file(path, MULTIMODAL).blobs[0] if is_remuxed else path, VISION)
    colours = [result.images[0].getpixel((x, 32)) for x in (32, 96, 160)]
    assert all(map(is_near, colours, [(255, 0, 0), (0, 255, 0), (255, 255, 255)])), colours
    assert "tone_mapped" in result.codes
