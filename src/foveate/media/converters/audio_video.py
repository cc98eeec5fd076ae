"""Converts audio and video: unchanged where the model accepts it, else transcoded or as frames.

For the `look` tool a page is one minute, or less if the model's limits are below one minute.
"""

import io
import itertools
import math
import wave
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from foveate.core.attachments import Attachment, MediaRef
from foveate.core.errors import InvalidMediaError, MediaLimitError
from foveate.core.notices import NoticeCode
from foveate.core.renditions import Rendition
from foveate.media import formats, limits
from foveate.media.colour_encoding import ColourEncoding
from foveate.media.rendition_builder import RenditionBuilder, group_consecutive

Span = tuple[float, float]

_MUXERS = {"mpeg": "mp3", "aac": "adts", "quicktime": "mov"} | {
    name: name for name in ("wav", "aiff", "flac", "ogg", "mp4", "webm")
}
# The codecs that vendors reliably decode, for containers that allow many codecs.
_SUPPORTED_CODECS = {
    "wav": "pcm_s16le",
    "mp4": "h264 hevc av1 aac",
    "quicktime": "h264 hevc aac",
    "webm": "vp8 vp9 av1 opus",
    "ogg": "opus vorbis",
    "mpeg": "mp3",
}
_HEADER_BYTES = 2_000
_MAX_SAMPLED_FRAMES = 20
_MAX_FRAME_SIDE = 1280
# The duration at the start of a native file that is checked for channels that cancel.
_POLARITY_CHECK_SECONDS = 60


class _Tracks(NamedTuple):
    """The tracks of a file.

    Attributes:
        channel_counts: The channel count of each audio track that has a decoder.
        codecs: The codecs of the tracks that are sent.
        unconverted: The number of other tracks, by kind.
    """

    channel_counts: list[int]
    codecs: set[str]
    unconverted: dict[str, int]


def _open_pcm_wav(data: bytes) -> wave.Wave_read | None:
    """Open 16-bit PCM WAV with the standard library, so that it needs no `av` extra."""
    try:
        file = wave.open(io.BytesIO(data))  # noqa: SIM115 (in memory)
    except (wave.Error, EOFError, RuntimeError):
        return None
    # A streaming recorder cannot seek back to write the true length, so validate it.
    size = file.getnframes() * file.getnchannels() * 2
    return file if file.getsampwidth() == 2 and 0 < size < len(data) else None


def read_properties(attachment: Attachment, ref: MediaRef) -> MediaRef:
    """Return `ref` with the duration, and with the kind and frame size that its streams have.

    Raises:
        InvalidMediaError: If the duration is zero.
        MediaLimitError: If the duration or the frame size exceeds its limit.
    """
    if wav := _open_pcm_wav(attachment.data):
        seconds = wav.getnframes() / wav.getframerate()
    else:
        ref, seconds = _probe_streams(attachment.data, ref)
    if seconds <= 0:
        raise InvalidMediaError(
            "The file has a duration of 0 seconds. Check how it was saved.", reason="empty"
        )
    limits.check_limit("seconds", seconds, limits.MAX_SECONDS, "seconds")
    return replace(ref, seconds=math.ceil(seconds * 1000) / 1000)


def _probe_streams(data: bytes, ref: MediaRef) -> tuple[MediaRef, float]:
    from foveate.media.converters import ffmpeg

    with ffmpeg.open_container(data) as source:
        limits.check_limit("seconds", (source.duration or 0) / 1e6, limits.MAX_SECONDS, "seconds")
        video_stream = ffmpeg.get_video_stream(source)
        if not (streams := ffmpeg.get_main_streams(source)):
            if not ffmpeg.count_unconverted_tracks(source):
                raise EOFError
            name = f"{ref.media_type} with a codec that FFmpeg cannot decode"
            raise formats.make_unsupported_error(name, "MP3 or H.264 MP4")
        container_type = ffmpeg.get_probed_type(source.format.name) or ref.media_type
        if video_stream:
            area = video_stream.codec_context.width * video_stream.codec_context.height
            limits.check_limit("video_pixels", area, limits.MAX_FRAME_PIXELS, "pixels")
        # Compute the duration from the packets: browsers write none in the header, and an MP3
        # header often has an estimate.
        end, size = 0.0, None
        for packet in source.demux(streams):
            if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end = max(end, float((timestamp + (packet.duration or 1)) * packet.time_base))
            # The rotation is available only on a decoded frame.
            if video_stream and not size and packet.stream is video_stream:
                for frame in video_stream.decode(packet):
                    size = (frame.width, frame.height)[:: -1 if frame.rotation % 180 else 1]
        seconds = end - ffmpeg.get_start_seconds(source)
    width, height = size or (None, None)
    kind = "video" if size else "audio"
    media_type = f"{kind}/{container_type.partition('/')[2]}"
    ref = replace(ref, kind=kind, media_type=media_type, width=width, height=height)
    return ref, seconds


def add_renditions(builder: RenditionBuilder) -> None:
    """Add the file to `builder` in its native format, or as transcoded audio and frames.

    Raises:
        UnsupportedModalityError: If the model accepts none of those representations.
    """
    tracks = _read_tracks(builder.data)
    _report_unconverted_tracks(builder, tracks)
    if not builder.has_selection and _add_native(builder, tracks):
        return
    ref, audio_type = builder.ref, _choose_audio_type(builder)
    sends_frames = ref.kind == "video" and builder.supports_images
    track_count = len(tracks.channel_counts)
    if not builder.fit or not (sends_frames or (audio_type and track_count)):
        remedy = "Choose a model that does, or set on_unsupported to a describer."
        raise builder.make_unsupported_error(
            ref.kind, f"does not accept this {ref.kind} ({ref.media_type}). {remedy}"
        )
    if not sends_frames:
        builder.reject_region()
    if audio_type and track_count:
        fraction = 0.5 if sends_frames else 1
        spans = _add_audio(builder, audio_type, range(track_count), track_count, fraction)
    else:
        spans, builder.audio_omitted = _select_spans(builder, math.inf), bool(track_count)
    if sends_frames:
        _add_frames(builder, spans)
    elif ref.kind == "video":
        builder.record_change(
            NoticeCode.AUDIO_ONLY,
            "Only its audio was sent, since the model does not support images.",
        )


def _read_tracks(data: bytes) -> _Tracks:
    if wav := _open_pcm_wav(data):
        return _Tracks([wav.getnchannels()], {"pcm_s16le"}, {})
    from foveate.media.converters import ffmpeg

    with ffmpeg.open_container(data) as source:
        streams = ffmpeg.get_main_streams(source)
        return _Tracks(
            [stream.codec_context.channels for stream in ffmpeg.list_audio_streams(source)],
            {stream.codec_context.codec.canonical_name for stream in streams},
            ffmpeg.count_unconverted_tracks(source),
        )


def _report_unconverted_tracks(builder: RenditionBuilder, tracks: _Tracks) -> None:
    if tracks.unconverted:
        counts = (
            f"{count} {kind}{'s' * (count > 1)}" for kind, count in tracks.unconverted.items()
        )
        message = f"Not converted: {', '.join(counts)}."
        builder.add_text(f"[{message}]".encode())
        builder.record_change(NoticeCode.UNCONVERTED, message)


def _choose_audio_type(builder: RenditionBuilder) -> str | None:
    """Return the model's name for the best output format that it accepts, if any."""
    accepted = {formats.get_subtype(name): name for name in reversed(builder.profile.audio_types)}
    return next((accepted[name] for name in ("mpeg", "wav", "flac") if name in accepted), None)


def _add_native(builder: RenditionBuilder, tracks: _Tracks) -> bool:
    ref, profile = builder.ref, builder.profile
    accepted_types = profile.audio_types if ref.kind == "audio" else profile.video_types
    accepted = {formats.get_subtype(media_type): media_type for media_type in accepted_types}
    candidates = [formats.get_subtype(ref.media_type)]
    if builder.fit and candidates[0] in ("mp4", "quicktime", "matroska", "webm"):
        candidates += ["mp4", "webm"]
    subtype = next(
        (name for name in candidates if name in accepted and _can_remux(name, tracks)), None
    )
    if not subtype or (ref.width and not builder.supports_images):
        return False
    rendition = Rendition(
        "video" if ref.width else "audio", "", accepted[subtype], 0, seconds=ref.seconds or 0
    )
    # Remuxing can remove most of a small file (cover art), but will not halve a large one.
    if builder.fit and builder.find_limit_error(replace(rendition, size=ref.size // 2)):
        return False
    # A vendor decodes one audio track and averages its channels. Tracks that this would lose are
    # transcoded: in addition to a video, and instead of an audio file.
    audio_type, track_count = _choose_audio_type(builder), len(tracks.channel_counts)
    lost_tracks = range(0)
    if builder.fit and audio_type and track_count:
        is_cancelled = tracks.channel_counts[0] > 1 and _has_cancelling_channels(builder.data)
        lost_tracks = range(0 if is_cancelled else 1, track_count)
    if (lost_tracks and not ref.width) or not (data := _strip_tags(builder.data, subtype)):
        return False
    data = builder.data if data == builder.data else data
    if not builder.try_add_native(replace(rendition, size=len(data)), data):
        return False
    if audio_type and lost_tracks:
        try:
            _add_audio(builder, audio_type, lost_tracks, track_count)
        except MediaLimitError:
            builder.reset()
            _report_unconverted_tracks(builder, tracks)
            return False
    if data is not builder.data:
        builder.record_change(
            NoticeCode.METADATA_REMOVED, "It was remuxed without tags, cover art or data tracks."
        )
    return True


def _can_remux(subtype: str, tracks: _Tracks) -> bool:
    if subtype in _SUPPORTED_CODECS:
        return tracks.codecs <= set(_SUPPORTED_CODECS[subtype].split())
    return subtype in _MUXERS


def _has_cancelling_channels(data: bytes) -> bool:
    import numpy as np

    from foveate.media.converters.downmix import has_cancelling_channels

    if wav := _open_pcm_wav(data):
        chunks = (wav.readframes(wav.getframerate()) for _ in range(_POLARITY_CHECK_SECONDS))
        channel_count = wav.getnchannels()
        return has_cancelling_channels(
            (np.frombuffer(chunk, np.int16) / 32768).reshape(-1, channel_count).astype(np.float32)
            for chunk in chunks
            if len(chunk) % (2 * channel_count) == 0
        )
    from foveate.media.converters import ffmpeg

    blocks = ffmpeg.iter_audio_blocks(data, ffmpeg.SAMPLE_RATE, 0, _POLARITY_CHECK_SECONDS, 0)
    return has_cancelling_channels(blocks)


def _strip_tags(data: bytes, subtype: str) -> bytes | None:
    if wav := _open_pcm_wav(data):
        with wave.open(buffer := io.BytesIO(), "wb") as writer:
            writer.setparams(wav.getparams())
            writer.writeframes(wav.readframes(wav.getnframes()))
        return buffer.getvalue()
    from foveate.media.converters import ffmpeg

    return ffmpeg.remux_without_metadata(data, _MUXERS[subtype])


def _select_spans(builder: RenditionBuilder, max_seconds: float) -> list[Span]:
    """Return the selected time spans, up to a total of `max_seconds`, and omit the rest."""
    seconds = builder.ref.seconds or 0
    if max_seconds >= seconds and builder.selection.pages is None:
        return [(0, seconds)]
    page_seconds = int(max(1, min(60, max_seconds)))
    numbers = builder.get_selected_pages(math.ceil(seconds / page_seconds))
    fitting_count = (
        len(numbers) if max_seconds >= seconds else max(1, int(max_seconds / page_seconds))
    )
    builder.omit_pages(numbers[fitting_count:], f"{page_seconds} seconds")
    return [
        ((first - 1) * page_seconds, min(seconds, last * page_seconds))
        for first, last in group_consecutive(numbers[:fitting_count])
    ]


def _add_audio(
    builder: RenditionBuilder,
    media_type: str,
    tracks: range,
    track_count: int,
    capacity_fraction: float = 1,
) -> list[Span]:
    """Add each of `tracks` separately, since a mix of two languages is unintelligible.

    Returns:
        The time spans that fit `capacity_fraction` of the remaining capacity.
    """
    from foveate.media.converters import ffmpeg

    subtype, profile = formats.get_subtype(media_type), builder.profile
    capacity_fraction /= len(tracks)
    request_bytes = builder.remaining_bytes * 3 / 4 * capacity_fraction
    size = min(builder.get_available_bytes("audio"), request_bytes) * 0.98 - _HEADER_BYTES
    max_tokens = builder.remaining_tokens * capacity_fraction * 0.98
    max_seconds = min(
        max_tokens / max(1, profile.audio_tokens_per_second),
        (profile.max_audio_seconds or math.inf) / len(tracks),
    )
    # Speech is intelligible at the lowest bitrate, so reduce the bitrate before truncating.
    bitrates = (64, 48, 32, 24, 16) if subtype == "mpeg" else (ffmpeg.SAMPLE_RATE * 16 // 1000,)
    spans = _select_spans(builder, min(max_seconds, size / (bitrates[-1] * 125)))
    total_seconds = sum(end - start for start, end in spans)
    kilobits = next((rate for rate in bitrates if rate * 125 * total_seconds <= size), bitrates[-1])
    for (start, end), track in itertools.product(spans, tracks):
        if data := ffmpeg.encode_audio(builder.data, subtype, kilobits, start, end, track):
            label = f"audio track {track + 1} of {track_count}" if track_count > 1 else "audio"
            if end - start != builder.ref.seconds or builder.ref.kind == "video":
                label += f" from {_format_timestamp(start)} to {_format_timestamp(end)}"
            label = "" if label == "audio" else label
            builder.add(
                Rendition("audio", "", media_type, len(data), label, seconds=end - start), data
            )
    builder.record_change(
        NoticeCode.CONVERTED, f"Its audio was converted to mono {media_type}, without tags."
    )
    return spans


def _add_frames(builder: RenditionBuilder, spans: Sequence[Span]) -> None:
    from foveate.media import dynamic_range, pixels
    from foveate.media.converters import ffmpeg

    full_size = builder.ref.width or 1, builder.ref.height or 1
    left, top, right, bottom = builder.get_selected_region(*full_size)
    box = int(left), int(top), math.ceil(right), math.ceil(bottom)
    extent = box[2] - box[0], box[3] - box[1]
    size = pixels.get_fitted_size(
        builder, *pixels.scale_size(extent, min(1, _MAX_FRAME_SIDE / max(extent)))
    )
    total_seconds = sum(end - start for start, end in spans)
    requested_count = min(_MAX_SAMPLED_FRAMES, math.ceil(total_seconds) + 1)
    count = max(1, pixels.count_images_that_fit(builder, size, requested_count))

    # Space the timestamps evenly over the concatenated spans, from first frame to last.
    times: list[float] = []
    elapsed = 0.0
    for start, end in spans:
        while (
            len(times) < count
            and (timestamp := total_seconds * len(times) / max(1, count - 1))
            <= elapsed + end - start + 1e-6
        ):
            times.append(start + timestamp - elapsed)
        elapsed += end - start

    frame_count = 0
    for timestamp, frame in ffmpeg.iter_frames_at(builder.data, times):
        # Rotate upright and resize to the first frame's size, since the resolution of a recorded
        # video call varies.
        image = frame.to_image().rotate(frame.rotation, expand=True).resize(full_size)
        if frame.rotation:
            builder.record_change(NoticeCode.ROTATED, "It was rotated upright.")
        image = image.resize(size, pixels.DOWNSCALE_FILTER, box)
        if (encoding := ColourEncoding(frame.color_primaries, frame.color_trc)).is_hdr:
            image = dynamic_range.tone_map(image, encoding)
            builder.record_change(NoticeCode.TONE_MAPPED, encoding.describe_tone_mapping())
        pixels.add_image(
            builder,
            image,
            box,
            f"frame at {_format_timestamp(timestamp)}",
            style="photo",
            share_count=count - frame_count,
        )
        frame_count += 1
    if not frame_count:
        raise EOFError
    builder.record_change(
        NoticeCode.FRAMES_SAMPLED,
        f"It was sampled as {frame_count} frames of {pixels.format_size(size)}.",
    )


def _format_timestamp(seconds: float) -> str:
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes}:{tenths / 10:04.1f}"
