"""Detects file formats by signature, and compares them with declared types and file names."""

import re
from typing import NamedTuple

from foveate.core.attachments import Kind
from foveate.core.errors import InvalidMediaError

PDF = "application/pdf"
SVG = "image/svg+xml"
_OOXML = "application/vnd.openxmlformats-officedocument."
_ODF = "application/vnd.oasis.opendocument."


class FileFormat(NamedTuple):
    """A file format that can be detected from its leading bytes.

    Attributes:
        media_type: The canonical media type.
        signature: A regular expression that matches the start of a file.
        extensions: The file extensions, separated by spaces.
        decoder: The image decoder or FFmpeg demuxer. No other decoder is tried on the file.
    """

    media_type: str
    signature: bytes
    extensions: str
    decoder: str


_BRAND = rb"....ftyp(?:....){0,8}?"
# The first match wins, so a specific signature must precede a general one.
_SIGNED_FORMATS = (
    FileFormat("image/png", rb"\x89PNG\r\n\x1a\n", "png apng", "Png"),
    FileFormat("image/jpeg", rb"\xff\xd8\xff", "jpg jpeg jfif mpo", "Jpeg"),
    FileFormat("image/gif", rb"GIF8[79]a", "gif", "Gif"),
    FileFormat("image/webp", rb"RIFF....WEBP", "webp", "WebP"),
    FileFormat("image/avif", _BRAND + rb"avi[fs]", "avif", "Avif"),
    FileFormat("image/heic", _BRAND + rb"(?:hei[cxms]|hev[cx]|m[is]f1)", "heic heif hif", "Heif"),
    FileFormat("image/x-canon-cr2", rb"II\*\0....CR\x02", "cr2", "Raw"),
    FileFormat("image/x-canon-cr3", rb"....ftypcrx ", "cr3", "Raw"),
    FileFormat("image/x-canon-crw", rb"II....HEAPCCDR", "crw", "Raw"),
    FileFormat("image/x-fuji-raf", rb"FUJIFILMCCD-RAW", "raf", "Raw"),
    FileFormat("image/x-olympus-orf", rb"IIR[OS]\x08\0|MMOR\0\0", "orf", "Raw"),
    FileFormat("image/x-panasonic-rw2", rb"IIU\0[\x08\x18]\0\0\0", "rw2", "Raw"),
    FileFormat("image/tiff", rb"II[*+]\0|MM\0[*+]", "tif tiff dng nef nrw arw pef srw", "Tiff"),
    FileFormat("image/jxl", rb"\xff\x0a|\0\0\0\x0cJXL \r\n\x87\n", "jxl", "Jxl"),
    FileFormat("image/jp2", rb"\0\0\0\x0cjP  \r\n\x87\n|\xffO\xffQ", "jp2 jpf jpx j2k", "Jpeg2K"),
    FileFormat("image/x-portable-anymap", rb"P[4-6]\s(?:#[^\n]*\n)*+\d+\s\d+\s", "pnm", "Ppm"),
    FileFormat("image/bmp", rb"BM.{12}[\x0c-\x7c]\0\0\0", "bmp", "Bmp"),
    FileFormat("image/x-icon", rb"\0\0\x01\0[^\0]\0", "ico", "Ico"),
    FileFormat(PDF, rb"\s*%PDF-\d", "pdf", ""),
    FileFormat("audio/wav", rb"(?:RIFF|RF64)....WAVE", "wav", "wav"),
    FileFormat("audio/x-w64", rb"riff\.\x91\xcf\x11", "w64", "w64"),
    FileFormat("audio/aiff", rb"FORM....AIF[FC]", "aif aiff", "aiff"),
    FileFormat("audio/flac", rb"fLaC[\0\x80]", "flac", "flac"),
    FileFormat("video/ogg", rb"OggS\0.{23}(?:\x80theora|fishead)", "ogv", "ogg"),
    FileFormat("audio/ogg", rb"OggS\0", "ogg oga opus", "ogg"),
    FileFormat("audio/amr", rb"#!AMR(?:-WB)?\n", "amr", "amr"),
    FileFormat("audio/x-caf", rb"caff\0\x01", "caf", "caf"),
    FileFormat("audio/basic", rb"\.snd\0", "au", "au"),
    FileFormat("audio/x-wavpack", rb"wvpk...\0", "wv", "wv"),
    FileFormat("audio/ac3", rb"\x0bw", "ac3 eac3", "ac3"),
    FileFormat("audio/aac", rb"\xff[\xf0\xf1\xf8\xf9]", "aac", "aac"),
    FileFormat("audio/mpeg", rb"ID3[\x02-\x04]|\xff[\xe2\xe3\xf2-\xf5\xfa-\xfd]", "mp3", "mp3"),
    FileFormat(
        "audio/mp4", rb"....ftyp(?:M4[AB] |(?!.*hdlr.{8}vide).*hdlr.{8}soun)", "m4a m4b", "mp4"
    ),
    FileFormat("video/quicktime", rb"....ftypqt  |\0...(?:moov|mdat|wide)", "mov", "mov"),
    FileFormat("video/mp4", rb"\0...ftyp", "mp4 m4v 3gp", "mp4"),
    FileFormat("audio/webm", rb"\x1aE\xdf\xa3(?!.*\x86.V_).*\x86.A_", "weba mka", "webm"),
    FileFormat("video/webm", rb"\x1aE\xdf\xa3.{0,40}webm", "webm", "webm"),
    FileFormat("video/x-matroska", rb"\x1aE\xdf\xa3", "mkv", "matroska"),
    FileFormat("video/x-msvideo", rb"RIFF....AVI ", "avi", "avi"),
    FileFormat("video/x-ms-asf", rb"0&\xb2u\x8ef\xcf\x11", "wmv wma", "asf"),
    FileFormat("video/x-flv", rb"FLV\x01", "flv", "flv"),
    FileFormat("video/mpeg", rb"\0\0\x01\xba", "mpg mpeg", "mpeg"),
    FileFormat("video/mp2t", rb"(?:....)?G@[\0\x11].{185}(?:....)?G", "m2ts", "mpegts"),
    # The quantifier is possessive, so that many comments cannot cause backtracking.
    FileFormat(
        SVG,
        rb"(?:\xef\xbb\xbf)?(?:\s|<\?.*?\?>|<!--.*?-->|<!DOCTYPE svg[^>\[]*(?:\[.*?\]\s*)?>)*+"
        rb"<(?:\w+:)?svg[\s>]",
        "svg",
        "",
    ),
)

_UNSUPPORTED_IMAGE_SIGNATURES = {
    "Photoshop (PSD)": rb"8BPS\0[\x01\x02]",
    "GIMP (XCF)": rb"gimp xcf ....\0",
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?(?:RADIANCE|RGBE)\n",
    "JPEG XR": rb"II\xbc[\0\x01]",
    "DICOM": rb".{128}DICM\x02\0",
    "FITS": rb"SIMPLE  = {20}T",
    "DjVu": rb"AT&TFORM\0",
    "EMF": rb"\x01\0\0\0.{36} EMF",
    "WMF": rb"\xd7\xcd\xc6\x9a|[\x01\x02]\0\x09\0\0[\x01\x03]",
    "DDS": rb"DDS \x7c\0",
    "QOI": rb"qoif\0",
    "PCX": rb"\x0a[\0\x02-\x05]\x01[\x01\x02\x04\x08]\0",
    "Apple icon (ICNS)": rb"icns\0",
    "Sigma raw (X3F)": rb"FOVb.\0",
    "Minolta raw (MRW)": rb"\0MRM\0",
}
_UNSUPPORTED_AUDIO_VIDEO_SIGNATURES = {
    "MIDI": rb"MThd\0\0\0\x06",
    "Monkey's Audio": rb"MAC .[\x0e\x0f]",
    "DSD": rb"DSD \x1c\0|FRM8\0",
    "SILK": rb"\x02?#!SILK_V3",
    "RealMedia": rb"\.RMF\0",
    "MXF": rb"\x06\x0e\x2b\x34\x02\x05",
}
_ID3_HEADER = re.compile(rb"ID3[\x02-\x04].(.)([\0-\x7f]{4})", re.DOTALL)
_ID3_FOOTER_FLAG = 0x10
_PADDING = re.compile(rb"\0{0,1048576}+")
_TAGGABLE_TYPES = ("audio/mpeg", "audio/aac", "audio/flac", "audio/wav", "audio/ogg", "audio/ac3")

OFFICE = {
    "docx": _OOXML + "wordprocessingml.document",
    "xlsx": _OOXML + "spreadsheetml.sheet",
    "pptx": _OOXML + "presentationml.presentation",
    "odt": _ODF + "text",
    "ods": _ODF + "spreadsheet",
    "odp": _ODF + "presentation",
    "epub": "application/epub+zip",
    "doc": "application/msword",
    "xls": "application/vnd.ms-excel",
    "ppt": "application/vnd.ms-powerpoint",
    "rtf": "application/rtf",
}
# Exports named .doc or .xls are often HTML or CSV, and Windows declares a CSV as Excel.
_OFFICE_BY_NAME = {
    name: media_type for name, media_type in OFFICE.items() if name not in ("doc", "xls", "rtf")
}
TYPES_BY_EXTENSION = _OFFICE_BY_NAME | {
    extension: file_format.media_type
    for file_format in _SIGNED_FORMATS
    for extension in file_format.extensions.split()
}

# Aliases of each subtype, after any "x-" prefix is removed.
_SUBTYPE_ALIASES = {
    "jpeg": "jpg pjpeg jfif mpo",
    "png": "apng",
    "heic": "heif heic-sequence heif-sequence",
    "tiff": "tif dng adobe-dng nikon-nef nikon-nrw sony-arw pentax-pef samsung-srw",
    "jp2": "jpx j2c",
    "portable-anymap": "portable-bitmap portable-graymap portable-pixmap",
    "ac3": "eac3",
    "bmp": "ms-bmp",
    "icon": "ico vnd.microsoft.icon",
    "svg+xml": "svg",
    "wav": "wave vnd.wave",
    "aiff": "aif",
    "mpeg": "mp3 mpeg3 mpga mpg",
    "mp4": "m4a m4b m4v 3gpp mp4a-latm",
    "quicktime": "mov",
    "ogg": "opus vorbis",
    "amr": "amr-wb",
    "msvideo": "avi",
    "ms-asf": "ms-wmv ms-wma wmv",
}
_CANONICAL_SUBTYPES = {
    alias: canonical for canonical, aliases in _SUBTYPE_ALIASES.items() for alias in aliases.split()
}
_SAME_CONTAINER = {"quicktime": "mp4", "matroska": "webm"}


def detect_format(data: bytes) -> FileFormat | None:
    """Return the image, PDF, audio or video format whose signature `data` has, if any."""
    head = data[:8192]
    if offset := find_audio_offset(data):
        return _match_signature(data[offset : offset + 8192]) or _match_signature(head)
    if file_format := _match_signature(head):
        return file_format
    # PDF readers accept bytes before the header, which some mail gateways and servers add.
    if re.search(rb"%PDF-\d", head[:1024]) and data[-1024:].rstrip(b"\0\r\n ").endswith(b"%%EOF"):
        return detect_format(b"%PDF-1")
    return None


def _match_signature(head: bytes) -> FileFormat | None:
    return next((row for row in _SIGNED_FORMATS if re.match(row.signature, head, re.DOTALL)), None)


def find_audio_offset(data: bytes) -> int:
    """Return the offset of the audio stream that follows ID3 tags or zero padding, or else 0."""

    def skip_padding(start: int) -> int:
        return padding.end() if (padding := _PADDING.match(data, start)) else start

    tag_end = 0
    for _ in range(16):  # Some editors prepend a tag without removing the previous one.
        if not (tag := _ID3_HEADER.match(data, skip_padding(tag_end))):
            break
        size = sum(byte << 7 * index for index, byte in enumerate(reversed(tag[2])))
        tag_end = tag.end() + size + (10 if tag[1][0] & _ID3_FOOTER_FLAG else 0)
    if not (offset := skip_padding(tag_end)):
        return 0
    following = _match_signature(data[offset : offset + 8192])
    if following and following.media_type in _TAGGABLE_TYPES and (tag_end or offset > 3):
        return offset
    following = _match_signature(data[tag_end : tag_end + 8192])
    return tag_end if following and get_kind(following.media_type) in ("audio", "video") else 0


def reject_unsupported_format(data: bytes) -> None:
    """Raise `InvalidMediaError` if `data` is in a known media format that has no decoder."""
    for name, signature in _UNSUPPORTED_IMAGE_SIGNATURES.items():
        if re.match(signature, data[:256], re.DOTALL):
            raise make_unsupported_error(name)
    for name, signature in _UNSUPPORTED_AUDIO_VIDEO_SIGNATURES.items():
        if re.match(signature, data[:256], re.DOTALL):
            raise make_unsupported_error(name, "MP3 or MP4")


def make_unsupported_error(name: str, alternatives: str = "PNG or JPEG") -> InvalidMediaError:
    """Return the error for a valid file in the format `name`, which cannot be decoded."""
    message = f"The file's format, {name}, is not supported. Export it as {alternatives}."
    return InvalidMediaError(message, reason="unsupported_type")


def get_decoder_name(data: bytes) -> str:
    """Return the image decoder or FFmpeg demuxer for `data`, or "none" if it is unknown."""
    file_format = detect_format(data)
    return file_format.decoder if file_format else "none"


def get_kind(media_type: str) -> Kind:
    """Return the attachment kind of `media_type`. Unknown types are documents."""
    kinds: dict[str, Kind] = {"image": "image", "audio": "audio", "video": "video"}
    return "pdf" if media_type == PDF else kinds.get(media_type.partition("/")[0], "document")


def normalize_media_type(media_type: str | None) -> str:
    """Return `media_type` in lower case without parameters, or "" if it is a generic type."""
    essence = (media_type or "").partition(";")[0].strip().lower()
    return "" if essence.endswith(("/octet-stream", "/*")) else essence


def get_subtype(media_type: str) -> str:
    """Return the canonical subtype of `media_type`, such as "jpeg" for "image/jpg"."""
    name = normalize_media_type(media_type).partition("/")[2].removeprefix("x-")
    return _CANONICAL_SUBTYPES.get(name, name)


def is_compatible_type(declared_type: str, detected_type: str) -> bool:
    """Return whether the normalized `declared_type` is a valid name for `detected_type`."""
    if get_kind(detected_type) == "document":
        if detected_type in OFFICE.values() and get_subtype(declared_type) in (
            "zip",
            "zip-compressed",
        ):
            return True
        return declared_type == detected_type or not has_signature(declared_type)
    if detected_type == SVG and get_subtype(declared_type) in ("xml", "plain"):
        return True
    declared_subtype, detected_subtype = get_subtype(declared_type), get_subtype(detected_type)
    return _SAME_CONTAINER.get(declared_subtype, declared_subtype) == _SAME_CONTAINER.get(
        detected_subtype, detected_subtype
    )


def has_signature(media_type: str) -> bool:
    """Return whether files of `media_type` have a signature, and so cannot be plain text."""
    # Systems that rely on the extension declare TypeScript as an MPEG transport stream.
    if media_type in ("video/mp2t", "video/vnd.dlna.mpeg-tts"):
        return False
    return get_kind(media_type) != "document" or media_type in _OFFICE_BY_NAME.values()


def get_extension(name: str | None) -> str:
    """Return the lower-case extension of `name` without the dot, or "" if it has none."""
    _, dot, suffix = (name or "").rpartition(".")
    return suffix.lower() if dot else ""


def get_type_from_name(name: str | None) -> str:
    """Return the media type that the extension of `name` implies, or "" for text and unknown."""
    return TYPES_BY_EXTENSION.get(get_extension(name), "")


def is_bitmap(data: bytes) -> bool:
    """Return whether `data` is an image that can be sent to a model."""
    file_format = detect_format(data)
    return bool(file_format and file_format.decoder and get_kind(file_format.media_type) == "image")
