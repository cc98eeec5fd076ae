"""Storage for blob bytes outside the database. The database still records which blobs exist."""

import asyncio
import hashlib
import os
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from foveate.core.optional_imports import require_extra
from foveate.store.obstore_process import ObstoreProcess, call_obstore

MARKER_SCOPE = "foveate-store"
"""The `tenant_scope` of the marker object, which binds a blob store to a database."""

_CLIENT_OPTION_NAMES = (
    *("allow_http", "allow_invalid_certificates", "connect_timeout", "timeout", "user_agent"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes", "http1_only", "http2_only"),
    *("pool_idle_timeout", "pool_max_idle_per_host"),
)


@dataclass(frozen=True, slots=True)
class BlobKey:
    """Identifies one object in a `BlobStore`.

    Attributes:
        tenant_scope: A digest of the tenant id, which is safe to use in an object name.
        sha256: The digest of the object's bytes.
        generation: Unique to each upload, so that a delayed delete cannot remove a newer copy.
    """

    tenant_scope: str
    sha256: str
    generation: str

    @classmethod
    def from_tenant(cls, tenant: str, sha256: str, generation: str) -> "BlobKey":
        """Build a key from a tenant id, which is "" for `tenant_id=None`.

        Args:
            tenant: The stored tenant id.
            sha256: The hash of the blob.
            generation: Distinguishes a blob from an earlier, deleted copy.
        """
        return cls(hashlib.sha256(tenant.encode()).hexdigest()[:32], sha256, generation)

    @property
    def object_name(self) -> str:
        """A relative name for the object that is safe in a bucket or a file system."""
        return f"{self.tenant_scope}/{self.sha256}/{self.generation}"


class BlobStore(Protocol):
    """The interface to implement in order to store blob bytes outside the database."""

    async def put(self, key: BlobKey, data: bytes, *, media_type: str) -> None:
        """Store an object, and return only once it is durable.

        Args:
            key: The object's key.
            data: The object's bytes.
            media_type: The media type of `data`.
        """

    async def get(self, key: BlobKey) -> bytes | None:
        """Read an object. The caller verifies its digest.

        Args:
            key: The object's key.

        Returns:
            The object's bytes, or None if it does not exist.
        """

    async def delete(self, key: BlobKey) -> None:
        """Delete an object. Deleting an object that does not exist must succeed.

        Args:
            key: The object's key.
        """


class InMemoryBlobStore:
    """A `BlobStore` for tests.

    Attributes:
        objects: The bytes of the stored blobs, by key. The marker object is not among them.
    """

    def __init__(self) -> None:
        self.objects: dict[BlobKey, bytes] = {}
        self._markers: dict[BlobKey, bytes] = {}

    async def put(self, key: BlobKey, data: bytes, *, media_type: str) -> None:
        """Store `data` under `key`.

        Args:
            key: The blob's key.
            data: The blob's bytes.
            media_type: The blob's media type.
        """
        self._get_mapping(key)[key] = data

    async def get(self, key: BlobKey) -> bytes | None:
        """Return the bytes stored under `key`, or None.

        Args:
            key: The blob's key.
        """
        return self._get_mapping(key).get(key)

    async def delete(self, key: BlobKey) -> None:
        """Delete the object at `key`, if it exists.

        Args:
            key: The blob's key.
        """
        self._get_mapping(key).pop(key, None)

    def _get_mapping(self, key: BlobKey) -> dict[BlobKey, bytes]:
        return self._markers if key.tenant_scope == MARKER_SCOPE else self.objects


class ObjectBlobStore:
    """A `BlobStore` on S3, Google Cloud Storage, Azure or a local directory.

    Args:
        url: `s3://bucket/prefix`, a `gs://` or `az://` URL, or the path of a directory.
        **options: Passed to `obstore.store.from_url`.

    Raises:
        MissingExtraError: The `objects` extra is not installed.
    """

    _runtime_pid: ClassVar[int | None] = None

    def __init__(self, url: str | os.PathLike[str], **options: Any) -> None:
        with require_extra("objects", "ObjectBlobStore"):
            from obstore.store import LocalStore, from_url
        if "://" not in (url := os.fspath(url)):
            url = Path(url).expanduser().absolute().as_uri()
        if url.startswith("file:"):
            options = {"mkdir": True, **options}
        else:
            client_options = _get_client_options(url) | (options.get("client_options") or {})
            options = {**options, "client_options": client_options}
        self._store = from_url(url, **options)
        self._subprocess: ObstoreProcess | None = None
        local_prefix = self._store.prefix if isinstance(self._store, LocalStore) else None
        self._directory = Path(local_prefix) if local_prefix else None

    async def put(self, key: BlobKey, data: bytes, *, media_type: str) -> None:
        """Store `data` durably under `key`.

        Args:
            key: The blob's key.
            data: The blob's bytes.
            media_type: The blob's media type.
        """
        # `media_type` is not stored, so that a public bucket cannot serve an executable page.
        await self._call_method("put", key, data)
        if self._directory:
            await asyncio.to_thread(_fsync_with_parents, self._directory / key.object_name)

    async def get(self, key: BlobKey) -> bytes | None:
        """Return the bytes stored under `key`, or None.

        Args:
            key: The blob's key.
        """
        return await self._call_method("get", key)

    async def delete(self, key: BlobKey) -> None:
        """Delete the object at `key`, if it exists.

        Args:
            key: The blob's key.
        """
        await self._call_method("delete", key)
        if self._directory:
            await asyncio.to_thread(_remove_partial_files, self._directory / key.object_name)

    async def _call_method(self, method: str, key: BlobKey, data: bytes = b"") -> bytes | None:
        ObjectBlobStore._runtime_pid = ObjectBlobStore._runtime_pid or os.getpid()
        if ObjectBlobStore._runtime_pid == os.getpid():
            return await call_obstore(self._store, method, key.object_name, data)
        if not (self._subprocess and self._subprocess.is_usable):
            self._subprocess = ObstoreProcess(self._store)
            weakref.finalize(self, self._subprocess.close)
        return await self._subprocess.call_method(method, key.object_name, data)


def _get_client_options(url: str) -> dict[str, str]:
    """Lift obstore's fixed 30 s request timeout, since the caller's deadline scales with size."""
    # Passing any client option makes obstore ignore those in the environment.
    prefix = {"s3": "AWS", "gs": "GOOGLE", "az": "AZURE", "ab": "AZURE"}.get(url[:2], "AWS")
    configured = {key: os.environ.get(f"{prefix}_{key.upper()}") for key in _CLIENT_OPTION_NAMES}
    return {"timeout": "1h"} | {key: value for key, value in configured.items() if value}


def _fsync_with_parents(path: Path) -> None:
    """Flush a file and its new parent directories, which obstore leaves in the page cache."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
    for directory in path.parents[:3] if os.name == "posix" else ():
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_partial_files(path: Path) -> None:
    """Remove the temporary files that obstore leaves if the process crashes during `put`."""
    with suppress(FileNotFoundError):
        for partial_file in path.parent.glob(f"{path.name}#*"):
            partial_file.unlink(missing_ok=True)
    with suppress(OSError):  # The directory may still contain another generation.
        path.parent.rmdir()
