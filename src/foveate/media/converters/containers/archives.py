"""Reads ZIP and tar archives, and single compressed files."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator

from foveate.core.attachments import MAX_FILE_BYTES, MediaRef
from foveate.media import document_types, limits
from foveate.media.document_content import DocumentContent, Member

_DECOMPRESSORS: dict[str, Callable[[io.BytesIO], io.BufferedIOBase]] = {
    document_types.GZIP: gzip.open,
    document_types.BZIP2: bz2.open,
    document_types.XZ: lzma.open,
}
_SYSTEM_FILE_NAMES = (".DS_Store", "Thumbs.db", "desktop.ini")
_ENCRYPTED_FLAG = 0x1
_OVERSIZE_PROBLEM = f"It is larger than {MAX_FILE_BYTES:,} bytes."


def read_archive(data: bytes, ref: MediaRef) -> DocumentContent:
    if ref.media_type == document_types.ZIP:
        members = _iter_zip_members(data)
    elif ref.media_type == document_types.TAR:
        members = _iter_tar_members(data)
    else:
        with _DECOMPRESSORS[ref.media_type](io.BytesIO(data)) as file:
            data = file.read(limits.MAX_UNPACKED_BYTES + 1)
        limit = limits.MAX_UNPACKED_BYTES
        limits.check_limit("unpacked_bytes", len(data), limit, "bytes or more when unpacked")
        if data[257:262] != b"ustar":
            return DocumentContent(
                "", members=[Member((ref.name or "file.").rpartition(".")[0], data)]
            )
        members = _iter_tar_members(data)
    return DocumentContent("", members=[m for m in members if not _is_system_file(m.name)])


def _is_system_file(path: str) -> bool:
    """Return whether an operating system added the file to describe a directory or another file."""
    name = path.rpartition("/")[2]
    return name in _SYSTEM_FILE_NAMES or name.startswith("._")


def _iter_zip_members(data: bytes) -> Iterator[Member]:
    try:
        # macOS writes UTF-8 names without setting the flag that declares them.
        archive = zipfile.ZipFile(io.BytesIO(data), metadata_encoding="utf-8")
    except UnicodeDecodeError:
        archive = zipfile.ZipFile(io.BytesIO(data))
    with archive:
        for entry in archive.infolist():
            if not entry.filename.endswith("/"):  # `is_dir` raises if the name is empty.
                yield _read_zip_member(archive, entry)


def _read_zip_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Member:
    if entry.flag_bits & _ENCRYPTED_FLAG:
        return Member(entry.filename, problem="It is encrypted.")
    if entry.file_size > MAX_FILE_BYTES:
        return Member(entry.filename, problem=_OVERSIZE_PROBLEM)
    try:
        return Member(entry.filename, archive.read(entry))
    except NotImplementedError:
        return Member(entry.filename, problem="Its compression method is not supported.")
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError):
        return Member(entry.filename, problem="It is corrupt.")


def _iter_tar_members(data: bytes) -> Iterator[Member]:
    unpacked_bytes = 0
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        for count, entry in enumerate(archive, 1):
            limits.check_limit("members", count, limits.MAX_MEMBERS, "members or more")
            # A sparse entry can be far larger than the archive.
            unpacked_bytes += entry.size
            limit = limits.MAX_UNPACKED_BYTES
            limits.check_limit(
                "unpacked_bytes", unpacked_bytes, limit, "bytes or more when unpacked"
            )
            if entry.isfile() and (file := archive.extractfile(entry)):
                yield Member(entry.name, file.read())
            elif not entry.isdir():
                yield Member(entry.name, problem="It is a link or a device, not a file.")
