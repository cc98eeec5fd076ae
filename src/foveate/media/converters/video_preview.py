"""Transcodes the start of a video to a format that every browser plays."""

import io
import math
from fractions import Fraction

from foveate.core.attachments import MediaRef
from foveate.core.optional_imports import require_extra
from foveate.media.converters import ffmpeg
from foveate.media.dispatch import translate_errors

with require_extra("av", "Converting this video"):
    import av

_FRAME_RATE = 12
_MAX_SIDE = 640


@translate_errors
def encode_video_preview(data: bytes, ref: MediaRef, max_seconds: float) -> bytes:
    """Return the first `max_seconds` of a video as a small upright WebM file with mono audio."""
    seconds = min(max_seconds, ref.seconds or 0)
    full_size = ref.width or 1, ref.height or 1
    width, height = (math.ceil(side * min(1, _MAX_SIDE / max(full_size))) for side in full_size)
    with ffmpeg.open_container(data) as source:
        has_audio = bool(ffmpeg.list_audio_streams(source))
    # The streams are encoded one after the other, so the muxer must buffer without a limit.
    options = {"max_interleave_delta": "0"}
    with av.open(buffer := io.BytesIO(), "w", format="webm", container_options=options) as file:
        encoder_options = {"deadline": "realtime", "cpu-used": "8", "b": "800k", "g": "48"}
        video = file.add_stream("libvpx", _FRAME_RATE, encoder_options)
        video.width, video.height, video.codec_context.time_base = width, height, Fraction(1, 1000)
        if has_audio:
            rate = ffmpeg.SAMPLE_RATE
            audio = file.add_stream("libopus", rate, layout="mono")
            sample_count = 0
            for block in ffmpeg.iter_mono_audio(data, rate, end=seconds):
                samples = av.AudioFrame.from_ndarray(block.reshape(1, -1), "flt", "mono")
                samples.sample_rate, samples.pts = rate, sample_count
                sample_count += len(block)
                file.mux(audio.encode(samples))
            file.mux(audio.encode(None))
        times = (index / _FRAME_RATE for index in range(math.ceil(seconds * _FRAME_RATE)))
        for timestamp, frame in ffmpeg.iter_frames_at(data, times):
            size = (height, width) if frame.rotation % 180 else (width, height)
            image = frame.reformat(*size).to_image().rotate(frame.rotation, expand=True)
            upright = av.VideoFrame.from_image(image)
            upright.pts, upright.time_base = round(timestamp * 1000), Fraction(1, 1000)
            file.mux(video.encode(upright))
        file.mux(video.encode(None))
    return buffer.getvalue()
