"""Limits the size of the in-memory store."""

from foveate.store.deletion_queue import delete_blobs
from foveate.store.drivers import Connection
from foveate.store.run_chains import select_chain
from foveate.store.runs import delete_run

MAX_BYTES = 256 * 2**20


def evict_oldest(db: Connection, current_run: tuple[str, str]) -> bool:
    """If the store exceeds `MAX_BYTES`, delete the oldest attachments and then the oldest runs.

    Attachments are evicted first because a conversation can continue with placeholders. Running
    and paused runs, the runs that they replay, and the attachments of both are never evicted.

    Args:
        db: A connection in a write transaction.
        current_run: The `(tenant, run_id)` being written, which is protected even if it has ended.

    Returns:
        Whether the store exceeded `MAX_BYTES`.
    """
    if _get_used_bytes(db) <= MAX_BYTES:
        return False
    protected_runs = {current_run}
    for tenant, run_id in db.execute(
        "SELECT tenant, run_id FROM foveate_runs"
        " WHERE status = 'running' OR status LIKE 'waiting%' OR run_id = ?",
        current_run[1],
    ):
        replayed = select_chain(db, tenant, run_id)
        protected_runs |= {(tenant, protected_id) for protected_id in (run_id, *replayed)}
    protected_originals = {
        (tenant, sha256)
        for tenant, run_id, sha256 in db.execute("SELECT tenant, run_id, root FROM foveate_refs")
        if (tenant, run_id) in protected_runs
    }
    # The target is well below the limit, so that this full scan is rare.
    target_bytes = MAX_BYTES * 3 // 4
    for original in db.execute(
        "SELECT tenant, root FROM foveate_roots WHERE purged_at IS NULL ORDER BY used_at"
    ):
        if original not in protected_originals and _get_used_bytes(db) > target_bytes:
            delete_blobs(db, *original)
            db.execute("DELETE FROM foveate_roots WHERE tenant = ? AND root = ?", *original)
    # Exclude blobs: if protected attachments cause the excess, deleting other runs does not help.
    [(blob_bytes,)] = db.execute("SELECT total(size) FROM foveate_blobs WHERE generation IS NULL")
    for run in db.execute("SELECT tenant, run_id FROM foveate_runs ORDER BY updated_at"):
        if _get_used_bytes(db) - blob_bytes <= target_bytes:
            break
        if run not in protected_runs:
            delete_run(db, *run)
    return True


def _get_used_bytes(db: Connection) -> int:
    [(used_bytes,)] = db.execute(
        "SELECT (page_count - freelist_count) * page_size"
        " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    )
    return int(used_bytes)
