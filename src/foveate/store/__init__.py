"""Persistence of journals and blobs. The same SQL runs in memory, on SQLite and on Postgres."""

from foveate.store.blob_stores import BlobKey, BlobStore, InMemoryBlobStore, ObjectBlobStore
from foveate.store.blob_writer import Blob, CacheEntry
from foveate.store.blobs import BlobInfo, Blobs, GcResult
from foveate.store.conversations import Conversation, ConversationInfo, ConversationTurn
from foveate.store.leases import CommitReceipt, Lease
from foveate.store.run_store import RunStore
from foveate.store.runs import RunInfo
from foveate.store.schema import SchemaStatus

__all__ = [
    "Blob",
    "BlobInfo",
    "BlobKey",
    "BlobStore",
    "Blobs",
    "CacheEntry",
    "CommitReceipt",
    "Conversation",
    "ConversationInfo",
    "ConversationTurn",
    "GcResult",
    "InMemoryBlobStore",
    "Lease",
    "ObjectBlobStore",
    "RunInfo",
    "RunStore",
    "SchemaStatus",
]
