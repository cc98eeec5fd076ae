import asyncio
import io
import random
import subprocess
import sys
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
from PIL import Image as Pillow

from foveate import Image, tool
from foveate.core.entries import AttachmentResolved, get_media_refs
from foveate.store.drivers import get_driver
from tests.support import find_program
from tests.support.services import KINDS, make_backend_params

NO_GRACE_PERIOD = timedelta(0)


def on_backends(*kinds):
    return pytest.mark.parametrize("backend", make_backend_params(kinds), indirect=True)


on_durable_backends = on_backends(*KINDS[1:])
on_databases = on_backends("sqlite", "postgres")
on_blob_stores = on_backends("sqlite+directory", "postgres+s3")


@tool(target="client")
def capture(): ...


class BlockingTool:
    """Provides a tool named `wait`, which sets `entered` and then blocks until `released`."""

    def __init__(self):
        self.entered, self.released = asyncio.Event(), asyncio.Event()

        @tool()
        async def wait() -> str:
            self.entered.set()
            await self.released.wait()
            return "waited"

        self.tool = wait


def execute_sql(backend, statement, *parameters):
    _, connect = get_driver(backend.url)
    with closing(connect()) as db:
        return db.execute(statement, *parameters)


def dump_storage(backend):
    """Return every byte in the database and the blob store, read without foveate."""
    if backend.kind.startswith("postgres"):
        dump = subprocess.check_output([find_program("pg_dump"), backend.url])
    else:
        # Read in a subprocess: closing a SQLite file here would drop this process's locks on it.
        files = Path(backend.url.removeprefix("sqlite:///")).parent.iterdir()
        script = "import sys\nfor f in sys.argv[1:]: sys.stdout.buffer.write(open(f, 'rb').read())"
        dump = subprocess.check_output([sys.executable, "-IS", "-c", script, *files])
    return b"".join([dump, *backend.read_objects().values()])


def contains_fragment(dump, data):
    """Search `dump` for short chunks of `data`, because a database splits a value into pages."""
    offsets = range(len(data) // 2, len(data) - 40, 499)
    chunks = [data[offset : offset + 24] for offset in offsets] or [data]
    distinctive = [chunk for chunk in chunks if len(set(chunk)) > 12][:20]
    assert distinctive
    return any(chunk in dump or chunk.hex().encode() in dump for chunk in distinctive)


async def read_referenced_blobs(store, run_id, tenant_id=None):
    """Return the run's originals and renditions by sha256, and raise if any is missing."""
    digests = set()
    for event in await store.read_events(run_id, tenant_id=tenant_id):
        digests |= {ref.sha256 for ref in get_media_refs(event.entry)}
        if isinstance(event.entry, AttachmentResolved) and event.entry.rendition_set:
            digests |= {rendition.sha256 for rendition in event.entry.rendition_set.renditions}
    return {d: await store.read_media(run_id, d, tenant_id=tenant_id) for d in digests}


def make_rotated_photo(seed=0):
    """Return a JPEG with an EXIF rotation, so that the model receives a rendition of it."""
    exif = Pillow.Exif()
    exif[0x0112] = 6
    noise = Pillow.frombytes("RGB", (96, 64), random.Random(seed).randbytes(96 * 64 * 3))
    noise.save(buffer := io.BytesIO(), "JPEG", exif=exif)
    return Image.from_bytes(buffer.getvalue())
