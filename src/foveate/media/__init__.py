"""Format detection and stateless conversion of attachments.

`inspect_attachment` builds a `MediaRef` from a file's headers, and `convert_attachment` produces
the renditions that one model accepts. Both are synchronous and thread-safe, so callers run them on
a thread or in a worker process. `foveate.media.converters` explains how to add a file format.

Error messages, labels and change messages in this package reach the model, in placeholders and tool
results. Rewording one changes request bodies and invalidates prompt caches.
"""

from foveate.media.dispatch import (
    attach,
    convert_attachment,
    decode_pcm,
    decrypt_pdf,
    extract_audio,
    inspect_attachment,
    preload_image_support,
)

__all__ = [
    "attach",
    "convert_attachment",
    "decode_pcm",
    "decrypt_pdf",
    "extract_audio",
    "inspect_attachment",
    "preload_image_support",
]
