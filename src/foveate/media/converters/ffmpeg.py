"""FFmpeg operations: opening containers, remuxing without metadata, and transcoding audio."""

import io
import itertools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import cast

import numpy as np

from foveate.core.errors import InvalidMediaError
from foveate.core.optional_imports import require_extra
from foveate.media import formats, limits
from foveate.media.converters.downmix import Block, mix_channels

with require_extra("av", "Reading this audio or video"):
    import av
    from av.bitstream import BitStreamFilterContext
    from av.container import InputContainer, OutputContainer

SAMPLE_RATE = 16_000
"""Models process mono audio at this rate in Hz, so transcoding retains no more."""
ENCODERS = {"mpeg": ("mp3", "libmp3lame"), "flac": ("flac", "flac"), "wav": ("wav", "pcm_s16le")}
# Cameras write their GPS position into these units of the video stream: SEI and metadata OBUs.
_METADATA_UNITS = {"h264": "6", "hevc": "39|40", "av1": "5"}
_SEEK_THRESHOLD_SECONDS = 4
_BLOCKS_PER_SECOND = 4
# A track that starts later than this is padded with silence. Less is an encoder's delay.
_MAX_ENCODER_DELAY_SECONDS = 0.25
_PROBED_DEMUXERS = {
    "mp3": "audio/mpeg",
    "aac": "audio/aac",
    "ac3": "audio/ac3",
    "eac3": "audio/ac3",
}


def open_container(data: bytes) -> InputContainer:
    """Open `data` with the demuxer of its detected format."""
    # Restricting the demuxer prevents a playlist from making FFmpeg open a file or a URL.
    offset, demuxer = formats.find_audio_offset(data), formats.get_decoder_name(data)
    if demuxer == "none" or (data.startswith(b"ID3") and not offset):
        demuxer = identify_stream(data) or demuxer
    return av.open(io.BytesIO(data[offset:]), "r", format=demuxer)


def identify_stream(data: bytes) -> str | None:
    """Return the demuxer of a headerless stream whose first frame follows arbitrary bytes."""
    options = {"format_whitelist": ",".join(_PROBED_DEMUXERS)}
    try:
        with av.open(io.BytesIO(data), "r", options=options) as source:
            return source.format.name if get_main_streams(source) else None
    except av.FFmpegError:
        return None


def get_probed_type(demuxer: str) -> str | None:
    """Return the media type of `demuxer`, if it is one that `identify_stream` returns."""
    return _PROBED_DEMUXERS.get(demuxer)


def get_video_stream(source: InputContainer) -> av.VideoStream | None:
    """Return the first video stream that has a decoder, if any."""
    return next((stream for stream in list_video_streams(source) if stream.codec_context), None)


def list_video_streams(source: InputContainer) -> list[av.VideoStream]:
    """Return the video streams that are not cover art."""
    cover = av.stream.Disposition.attached_pic
    return [stream for stream in source.streams.video if not stream.disposition & cover]


def list_audio_streams(source: InputContainer) -> list[av.AudioStream]:
    """Return the audio streams that have a decoder."""
    return [stream for stream in source.streams.audio if stream.codec_context]


def get_main_streams(source: InputContainer) -> tuple[av.VideoStream | av.AudioStream, ...]:
    """Return the main video stream, if any, and every audio stream that has a decoder."""
    video_stream = get_video_stream(source)
    return (*([video_stream] if video_stream else []), *list_audio_streams(source))


def count_unconverted_tracks(source: InputContainer) -> dict[str, int]:
    """Count the tracks with content that `get_main_streams` omits, by kind."""
    counts = {
        "video track": len(list_video_streams(source)) - bool(get_video_stream(source)),
        "audio track": len(source.streams.audio) - len(list_audio_streams(source)),
        "subtitle track": len(source.streams.subtitles),
    }
    return {kind: count for kind, count in counts.items() if count}


def get_start_seconds(source: InputContainer) -> float:
    """Return the timestamp at which `source` starts, in seconds."""
    return (source.start_time or 0) / av.time_base


def _open_output(buffer: io.BytesIO, muxer: str) -> OutputContainer:
    options = {"fflags": "+bitexact"} | ({"id3v2_version": "0"} if muxer == "mp3" else {})
    return av.open(buffer, "w", format=muxer, container_options=options)


def remux_without_metadata(data: bytes, muxer: str) -> bytes | None:
    """Copy the main streams of `data` without tags, cover art, chapters or data tracks.

    Returns:
        The new file, or None if the muxer rejects the streams or their timestamps.
    """
    buffer = io.BytesIO()
    try:
        with open_container(data) as source, _open_output(buffer, muxer) as output:
            streams = get_main_streams(source)
            # Without `opaque`, PyAV looks for an encoder of the decoder's name, which AV1 lacks.
            output_streams = {
                stream.index: output.add_stream_from_template(stream, opaque=True)
                for stream in streams
            }
            filters = {
                stream.index: BitStreamFilterContext(
                    f"filter_units=remove_types={units}", stream, output_streams[stream.index]
                )
                for stream in streams
                if (units := _METADATA_UNITS.get(stream.codec_context.codec.canonical_name))
            }
            for packet in source.demux(streams):
                index = packet.stream_index
                if packet.size:
                    packets = filters[index].filter(packet) if index in filters else [packet]
                    for filtered_packet in packets:
                        filtered_packet.stream = output_streams[index]
                        output.mux(filtered_packet)
    except av.FFmpegError:
        return None
    return buffer.getvalue()


def iter_mono_audio(
    data: bytes, rate: int, start: float = 0, end: float = math.inf, track: int | None = None
) -> Iterator[Block]:
    """Yield blocks of mono samples at `rate` Hz, from `start` to `end` seconds.

    `track` is an index into `list_audio_streams`. If it is None, all tracks are mixed.

    Raises:
        InvalidMediaError: If too many packets fail to decode.
    """
    if track is not None:
        return mix_channels(iter_audio_blocks(data, rate, start, end, track))
    with open_container(data) as source:
        track_count = len(list_audio_streams(source))
    tracks = [iter_mono_audio(data, rate, start, end, index) for index in range(track_count)]
    silence = np.zeros(0, np.float32)
    return mix_channels(map(_stack_tracks, itertools.zip_longest(*tracks, fillvalue=silence)))


def _stack_tracks(tracks: tuple[Block, ...]) -> Block:
    block = np.zeros((max(map(len, tracks)), len(tracks)), np.float32)
    for index, samples in enumerate(tracks):
        block[: len(samples), index] = samples
    return block


def iter_audio_blocks(
    data: bytes, rate: int, start: float, end: float, track: int
) -> Iterator[Block]:
    """Yield all channels of one audio track in blocks of equal length, except for the last."""
    length = max(1, rate // _BLOCKS_PER_SECOND)
    block, filled_count = np.zeros((length, 1), np.float32), 0
    for samples in _iter_samples(data, rate, start, end, track):
        while len(samples):
            # The channel count of a broadcast changes between programmes.
            if not filled_count:
                block = np.zeros((length, samples.shape[1]), np.float32)
            elif samples.shape[1] > block.shape[1]:
                block = np.pad(block, ((0, 0), (0, samples.shape[1] - block.shape[1])))
            part, samples = samples[: length - filled_count], samples[length - filled_count :]
            block[filled_count : filled_count + len(part), : part.shape[1]] = part
            if not (filled_count := (filled_count + len(part)) % length):
                yield np.nan_to_num(block, posinf=1, neginf=-1)
    if filled_count:
        yield np.nan_to_num(block[:filled_count], posinf=1, neginf=-1)


def _iter_samples(data: bytes, rate: int, start: float, end: float, track: int) -> Iterator[Block]:
    with open_container(data) as source:
        stream, base_time = list_audio_streams(source)[track], get_start_seconds(source)
        if start:
            source.seek(int((base_time + start - 1) * av.time_base))
        frames = _decode_audio_frames(source, stream)
        if not (first_frame := next(frames, None)):
            return
        first_time = (first_frame.time or 0) - base_time
        if not start and first_time < _MAX_ENCODER_DELAY_SECONDS:
            first_time = 0
        if (delay := min(first_time, end, limits.MAX_SECONDS) - start) > 0:
            yield np.broadcast_to(np.float32(0), (int(delay * rate), 1))
        offset = round(first_time * rate)
        for part in _resample_frames(itertools.chain([first_frame], frames), rate):
            first, last = max(0, start * rate - offset), min(part.samples, end * rate - offset)
            if last < 0:
                return
            samples = np.frombuffer(
                bytes(part.planes[0]), np.float32, part.samples * part.layout.nb_channels
            )
            yield samples.reshape(part.samples, -1)[int(first) : int(last)]
            offset += part.samples


def _resample_frames(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[av.AudioFrame]:
    """Convert `frames` to interleaved floats at `rate` Hz, retaining their channels."""
    for _, group in itertools.groupby(
        frames, lambda frame: (frame.format.name, frame.layout.name, frame.rate)
    ):
        resampler = av.AudioResampler("flt", rate=rate, frame_size=rate // _BLOCKS_PER_SECOND)
        for frame in itertools.chain(group, [None]):  # None flushes the resampler.
            yield from resampler.resample(frame)


def _decode_audio_frames(source: InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    failure_count = packet_count = 0
    for packet in source.demux(stream):
        packet_count += 1
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            failure_count += 1
    # Tolerate a few failures, as players do: trailing MP3 tags look like an invalid packet.
    if failure_count > min(packet_count // 4, max(2, packet_count // 100)):
        raise InvalidMediaError(
            f"{failure_count:,} of the {packet_count:,} audio packets are corrupt. "
            "Export the file again.",
            reason="corrupt",
        )


def encode_audio(
    data: bytes,
    subtype: str,
    kilobits: int,
    start: float = 0,
    end: float = math.inf,
    track: int | None = None,
) -> bytes | None:
    """Transcode part of a file's audio to a mono file without metadata.

    Args:
        data: The source file.
        subtype: The output format, a key of `ENCODERS`.
        kilobits: The bitrate in kbit/s.
        start: The start time in seconds.
        end: The end time in seconds.
        track: An index into `list_audio_streams`, or None to mix all tracks.

    Returns:
        The new file, or None if that interval has no audio.
    """
    muxer, codec = ENCODERS[subtype]
    sample_count = 0
    with _open_output(buffer := io.BytesIO(), muxer) as file:
        stream = cast(av.AudioStream, file.add_stream(codec, SAMPLE_RATE, layout="mono"))
        stream.codec_context.bit_rate = kilobits * 1000
        stream.codec_context.options = {"compression_level": "7", "flags": "+bitexact"}
        for block in iter_mono_audio(data, SAMPLE_RATE, start, end, track):
            frame = av.AudioFrame("s16", "mono", len(block))
            frame.planes[0].update(np.rint(block.clip(-1, 1) * 32767).astype(np.int16).tobytes())
            frame.sample_rate, frame.time_base = SAMPLE_RATE, Fraction(1, SAMPLE_RATE)
            frame.pts = sample_count
            sample_count += frame.samples
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return buffer.getvalue() if sample_count else None


def iter_frames_at(data: bytes, times: Iterable[float]) -> Iterator[tuple[float, av.VideoFrame]]:
    """Yield the timestamp and frame displayed at each of the ascending `times`, without repeats."""
    with open_container(data) as source:
        stream = cast(av.VideoStream, get_video_stream(source))
        base_time = get_start_seconds(source)
        # VP8's slice threads race, which would make the decoded pixels nondeterministic.
        stream.codec_context.thread_count = 1
        frames = source.decode(stream)
        current_frame = last_timestamp = None
        next_frame = next(frames, None)
        for time in times:
            if next_frame and base_time + time - (next_frame.time or 0) > _SEEK_THRESHOLD_SECONDS:
                source.seek(int((base_time + time) * av.time_base))
                frames = source.decode(stream)
                next_frame = next(frames, None)
                current_frame = next_frame or current_frame
            while next_frame and (not current_frame or (next_frame.time or 0) <= base_time + time):
                current_frame, next_frame = next_frame, next(frames, None)
            if not current_frame:
                continue
            timestamp = max(0, (current_frame.time or 0) - base_time)
            if timestamp != last_timestamp:
                yield (last_timestamp := timestamp), current_frame
