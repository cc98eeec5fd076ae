"""The tables and their migrations. Append to `_MIGRATIONS`; never edit a released migration."""

from dataclasses import dataclass

from foveate.core.errors import SchemaOutOfDateError
from foveate.store.drivers import Connection, PostgresConnection
from foveate.store.lineage import build_lineage
from foveate.store.run_summaries import build_summaries

# The column `root` is the sha256 of an original, which every blob derived from it also carries.
# `foveate_roots` has one row per original, `foveate_memos` contains the cache entries, and
# `foveate_trash` is the deletion queue.
# Indexes repeat `root` so that SQLite, which has no statistics, prefers them to the primary key.
_VERSION_1 = """
CREATE TABLE foveate_store (version INTEGER NOT NULL, purges BIGINT NOT NULL);
INSERT INTO foveate_store VALUES (0, 0);
CREATE TABLE foveate_runs (
    tenant TEXT, run_id TEXT, status TEXT NOT NULL, length INTEGER NOT NULL,
    token TEXT, expires_at FLOAT8 NOT NULL, cancel INTEGER NOT NULL,
    started_at FLOAT8 NOT NULL, updated_at FLOAT8 NOT NULL,
    agent TEXT NOT NULL, model TEXT NOT NULL, parent_run_id TEXT,
    tags TEXT NOT NULL, metadata BYTEA NOT NULL,
    PRIMARY KEY (tenant, run_id));
CREATE INDEX foveate_runs_newest ON foveate_runs (started_at);
CREATE INDEX foveate_runs_tenant ON foveate_runs (tenant, started_at);
CREATE INDEX foveate_runs_status ON foveate_runs (status, tenant, started_at);
CREATE INDEX foveate_runs_parent ON foveate_runs (tenant, parent_run_id, started_at)
    WHERE parent_run_id IS NOT NULL;
CREATE TABLE foveate_entries (
    tenant TEXT, run_id TEXT, seq INTEGER, at FLOAT8 NOT NULL, entry BYTEA NOT NULL,
    PRIMARY KEY (tenant, run_id, seq));
CREATE TABLE foveate_roots (
    tenant TEXT, root TEXT, used_at FLOAT8 NOT NULL, purged_at FLOAT8, reason TEXT,
    PRIMARY KEY (tenant, root));
CREATE TABLE foveate_refs (
    tenant TEXT, root TEXT, run_id TEXT, PRIMARY KEY (tenant, root, run_id));
CREATE INDEX foveate_refs_run ON foveate_refs (tenant, run_id, root);
CREATE TABLE foveate_blobs (
    tenant TEXT, sha256 TEXT, root TEXT, media_type TEXT NOT NULL, size BIGINT NOT NULL,
    generation TEXT, data BYTEA,
    PRIMARY KEY (tenant, root, sha256));
CREATE INDEX foveate_blobs_derived ON foveate_blobs (tenant, sha256, root) WHERE sha256 <> root;
CREATE TABLE foveate_memos (
    tenant TEXT, root TEXT, key TEXT, value BYTEA NOT NULL, PRIMARY KEY (tenant, root, key));
CREATE TABLE foveate_trash (
    generation TEXT PRIMARY KEY, tenant TEXT NOT NULL, root TEXT NOT NULL, sha256 TEXT NOT NULL,
    due_at FLOAT8 NOT NULL);
-- postgres: ALTER TABLE foveate_blobs ALTER data SET STORAGE EXTERNAL
"""
# `foveate_collected` lets a purge distinguish a recently collected original from an unknown one.
_VERSION_2 = """
ALTER TABLE foveate_store ADD blob_store_marker TEXT;
ALTER TABLE foveate_roots ADD hook_version TEXT;
ALTER TABLE foveate_runs ADD queued INTEGER NOT NULL DEFAULT 0;
ALTER TABLE foveate_runs ADD previous_run_id TEXT;
CREATE INDEX foveate_runs_previous ON foveate_runs (tenant, previous_run_id, run_id)
    WHERE previous_run_id IS NOT NULL;
ALTER TABLE foveate_runs ADD conversation_id TEXT;
CREATE INDEX foveate_runs_conversation ON foveate_runs (tenant, conversation_id, started_at)
    WHERE conversation_id IS NOT NULL;
CREATE TABLE foveate_conversations (
    tenant TEXT, conversation_id TEXT, last_run_id TEXT NOT NULL,
    started_at FLOAT8 NOT NULL, updated_at FLOAT8 NOT NULL,
    tags TEXT NOT NULL, metadata BYTEA NOT NULL,
    PRIMARY KEY (tenant, conversation_id));
CREATE INDEX foveate_conversations_newest ON foveate_conversations (tenant, updated_at);
CREATE TABLE foveate_settings (
    tenant TEXT, run_id TEXT, settings BYTEA NOT NULL, PRIMARY KEY (tenant, run_id));
CREATE TABLE foveate_lineage (
    tenant TEXT, source_id TEXT, run_id TEXT, PRIMARY KEY (tenant, source_id, run_id));
CREATE INDEX foveate_lineage_run ON foveate_lineage (tenant, run_id, source_id);
CREATE TABLE foveate_deleted_runs (tenant TEXT, run_id TEXT, PRIMARY KEY (tenant, run_id));
CREATE TABLE foveate_collected (
    tenant TEXT, digest TEXT, collected_at FLOAT8 NOT NULL, PRIMARY KEY (tenant, digest))
"""
# This is part of version 2, but a version 2 database may have been created without it.
# The columns that a search reads precede `summary`, which can be long. On SQLite the group
# index covers every filter but the text. Postgres limits the size of an index's row.
_SUMMARIES = """
CREATE TABLE foveate_summaries (
    tenant TEXT, run_id TEXT, group_id TEXT NOT NULL, status TEXT NOT NULL,
    started_at FLOAT8 NOT NULL, updated_at FLOAT8 NOT NULL,
    tags TEXT NOT NULL, agent TEXT NOT NULL, model TEXT NOT NULL,
    input_text TEXT NOT NULL, answer_text TEXT NOT NULL,
    entry_count INTEGER NOT NULL, summary BYTEA NOT NULL,
    PRIMARY KEY (run_id, tenant));
CREATE INDEX foveate_summaries_group ON foveate_summaries (tenant, group_id, started_at
    -- sqlite: , run_id, status, tags, agent, model
);
CREATE INDEX foveate_summaries_updated ON foveate_summaries (updated_at)
"""
_MIGRATIONS = [_VERSION_1, _VERSION_2]
_MIGRATION_LOCK_ID = 0x666F7665


@dataclass(frozen=True, slots=True)
class SchemaStatus:
    """The schema versions of a database and of this release.

    Attributes:
        found: The latest version whose tables the database has, or 0 if it has none.
        expected: The version that this release requires.
    """

    found: int
    expected: int


def get_status(db: Connection) -> SchemaStatus:
    """Read the database's schema version."""
    version = _select_version(db)
    is_incomplete = version == 2 and not db.has_table("foveate_summaries")
    return SchemaStatus(1 if is_incomplete else version, len(_MIGRATIONS))


def _select_version(db: Connection) -> int:
    if not db.has_table("foveate_store"):
        return 0
    return int(db.execute("SELECT version FROM foveate_store")[0][0])


def migrate(db: Connection) -> SchemaStatus:
    """Apply the pending migrations in the current transaction, and return the new status."""
    if isinstance(db, PostgresConnection):
        db.execute("SET LOCAL statement_timeout = 0")
        db.execute("SET LOCAL lock_timeout = 0")
        db.execute("SELECT pg_advisory_xact_lock(?)", _MIGRATION_LOCK_ID)
    current_version = get_status(db).found
    for version, script in enumerate(_MIGRATIONS[current_version:], current_version + 1):
        if _select_version(db) < version:
            _execute_script(db, script)
            if version == 2:
                _mark_queued_runs(db)
                build_lineage(db)
        if version == 2:
            _execute_script(db, _SUMMARIES)
            build_summaries(db)
        db.execute("UPDATE foveate_store SET version = ?", version)
    require_current(status := get_status(db))
    return status


def _execute_script(db: Connection, script: str) -> None:
    dialect = "postgres" if isinstance(db, PostgresConnection) else "sqlite"
    for statement in script.replace(f"-- {dialect}:", "").split(";"):
        db.execute(statement)


def _mark_queued_runs(db: Connection) -> None:
    """Mark the version 1 runs that were created and released, and never executed or resumed."""
    db.execute(
        "UPDATE foveate_runs SET queued = 1 WHERE status = 'running' AND token IS NULL"
        " AND parent_run_id IS NULL AND NOT EXISTS (SELECT 1 FROM foveate_entries e"
        "  WHERE e.tenant = foveate_runs.tenant AND e.run_id = foveate_runs.run_id"
        "  AND substr(entry, 1, 21) IN (?, ?))",
        *(b'{"type":"run_resumed"', b'{"type":"model_reply"'),
    )


def require_current(status: SchemaStatus) -> None:
    """Raise `SchemaOutOfDateError` unless the database has the version of this release."""
    if status.found != status.expected:
        remedy = (
            "Run `foveate db migrate`." if status.found < status.expected else "Upgrade foveate."
        )
        raise SchemaOutOfDateError(
            f"The database has schema version {status.found}, and this release requires version "
            f"{status.expected}. {remedy}"
        )
