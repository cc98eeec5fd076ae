"""`foveate gc`, `foveate purge` and `foveate db`, which maintain a store."""

import asyncio
import re
import sys
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from datetime import timedelta
from typing import Annotated, TypeVar

import typer

from foveate.cli import options, output
from foveate.cli.runs import find_run
from foveate.core.errors import StoreError
from foveate.store import RunStore
from foveate.store.drivers import get_sqlite_path

T = TypeVar("T")
_TIME_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}

database_app = typer.Typer(help="Check, upgrade or maintain the database.")


def collect_garbage(
    older_than: Annotated[
        str,
        typer.Option(
            metavar="AGE", help="The minimum age of a deleted blob, such as 90s, 30m, 12h or 7d."
        ),
    ] = "24h",
    limit: Annotated[
        int | None, typer.Option(min=1, help="The maximum number of blobs to delete.")
    ] = None,
    as_json: options.JsonOption = False,
    database: options.DatabaseOption = None,
    blobs: options.BlobsOption = None,
) -> None:
    """Delete the blobs that no run references, for every tenant.

    The command is safe to use while runs are executing.
    """
    from rich.filesize import decimal

    if not (age := re.fullmatch(r"(\d{1,5})([smhd])", older_than)):
        raise ValueError(
            "--older-than must be a number of up to five digits and a unit, such as 90s, 30m, 12h "
            f"or 7d, got {older_than!r}."
        )
    min_age = timedelta(**{_TIME_UNITS[age[2]]: int(age[1])})
    store = options.open_store(database, blobs)
    with output.show_progress("Collecting"):
        result = _run_and_close(
            store, lambda: store.blobs.collect_garbage(older_than=min_age, limit=limit)
        )
    blob_count = output.format_count(result.deleted_blobs, "blob")
    _print_result(as_json, result, f"Deleted {blob_count}, {decimal(result.bytes_freed)}.")
    if result.failed_blobs:
        raise StoreError(
            f"{output.format_count(result.failed_blobs, 'blob')} could not be deleted from the "
            "blob store. Check its permissions and retention locks, and run the command again."
        )


def purge(
    media: Annotated[
        list[str] | None,
        typer.Argument(help="Attachment ids such as img_0123456789ab, or SHA-256 digests."),
    ] = None,
    reason: Annotated[
        str | None, typer.Option(help="The reason, which is stored instead of the attachments.")
    ] = None,
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="Delete this run and its sub-agents' runs.")
    ] = None,
    whole_tenant: Annotated[
        str | None, typer.Option(metavar="ID", help="Erase all of this tenant's runs and blobs.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Skip the confirmation prompt.")] = False,
    as_json: options.JsonOption = False,
    database: options.DatabaseOption = None,
    blobs: options.BlobsOption = None,
    tenant: options.TenantOption = None,
) -> None:
    """Permanently erase attachments, a run or a tenant.

    Everything that was derived from an attachment is erased with it.
    """
    if sum(map(bool, (media, run, whole_tenant))) != 1 or (whole_tenant and tenant):
        raise ValueError(
            "Pass exactly one of attachment ids, --run and --whole-tenant. "
            "--whole-tenant cannot be combined with --tenant."
        )

    store = options.open_store(database, blobs)
    # Without this check, a purge of the wrong database would appear to succeed.
    if not _run_and_close(store, store.schema_status).found:
        raise ValueError("The database has no foveate tables. Check --database.")

    def require_confirmation(target: str) -> None:
        if yes:
            return
        if not sys.stdin.isatty():
            raise ValueError(f"This command permanently erases {target}. Add --yes to confirm.")
        prompt = output.format_single_line(f"Permanently erase {target}?")
        typer.confirm(prompt, abort=True, err=True)

    if whole_tenant:
        run_count = _run_and_close(store, lambda: store.count_runs(tenant_id=whole_tenant))
        target = f"the tenant {whole_tenant} and its {output.format_count(run_count, 'run')}"
        require_confirmation(target)
        if not _run_and_close(store, lambda: store.erase_tenant(whole_tenant)):
            raise ValueError(
                f"The database has no data for the tenant {whole_tenant}. "
                "Check --whole-tenant and --database."
            )
        _print_result(as_json, {"tenant_id": whole_tenant, "runs": run_count}, f"Erased {target}.")
    elif run:
        run_id = _run_and_close(store, lambda: find_run(store, run, tenant)).run_id
        require_confirmation(f"the run {run_id}")
        _run_and_close(store, lambda: store.delete_run(run_id, tenant_id=tenant))
        text = f"Deleted the run {run_id}. `foveate gc` deletes the blobs that only it referenced."
        _print_result(as_json, {"run_id": run_id}, text)
    elif media:

        async def resolve_digests() -> list[str]:
            return [(await store.blobs.info(id, tenant_id=tenant)).sha256 for id in media]

        async def purge_digests() -> list[bool]:
            return [await store.blobs.purge(d, reason=reason, tenant_id=tenant) for d in digests]

        # All ids are resolved first, so that nothing is erased if one of them is mistyped.
        digests = _run_and_close(store, resolve_digests)
        require_confirmation(", ".join(media))
        purged = dict(zip(media, _run_and_close(store, purge_digests), strict=True))
        lines = (f"Purged {id}." if purged[id] else f"{id} was already purged." for id in purged)
        _print_result(as_json, {"purged": purged}, "\n".join(lines))


@database_app.command("migrate")
def migrate_schema(
    as_json: options.JsonOption = False, database: options.DatabaseOption = None
) -> None:
    """Create the tables, or upgrade them to this release's schema."""
    store = RunStore(options.resolve_database_url(database))
    schema = _run_and_close(store, store.migrate)
    _print_result(as_json, schema, f"The schema is at version {schema.found}.")


@database_app.command("status")
def check_schema(
    as_json: options.JsonOption = False, database: options.DatabaseOption = None
) -> None:
    """Compare the schema version with this release's, and exit with 1 if they differ."""
    store = options.open_store(database)
    schema = _run_and_close(store, store.schema_status)
    actual, expected = schema.found, schema.expected
    remedy = "Run `foveate db migrate`." if actual < expected else "Upgrade foveate."
    comparison = "which is current." if actual == expected else f"and must be {expected}. {remedy}"
    _print_result(as_json, schema, f"The schema is at version {actual}, {comparison}")
    raise typer.Exit(actual != expected)


@database_app.command("bind")
def bind_blob_store(
    database: options.DatabaseOption = None, blobs: options.BlobsOption = None
) -> None:
    """Bind the database to another blob store, in place of one that is lost.

    Objects that remain in the previous blob store can no longer be read or erased.
    """
    store = options.open_store(database, blobs)
    _run_and_close(store, store.bind_blob_store)
    output.print_text("The database is bound to this blob store.")


@database_app.command("vacuum")
def vacuum_database(database: options.DatabaseOption = None) -> None:
    """Rebuild a SQLite file, so that it shrinks now and after every later erasure."""
    if not get_sqlite_path(options.resolve_database_url(database)):
        raise ValueError("--database must be a SQLite file. On Postgres, run VACUUM FULL.")
    store = options.open_store(database)
    _run_and_close(store, store.vacuum_database)
    output.print_text("Rebuilt the database file.")


def _run_and_close(store: RunStore, operation: Callable[[], Awaitable[T]]) -> T:
    """Run `operation` in a new event loop, then close the connections of `store`."""

    async def run_operation() -> T:
        # `async with store` would raise for an outdated schema, which `db migrate` must accept.
        async with aclosing(store):
            return await operation()

    return asyncio.run(run_operation())


def _print_result(as_json: bool, value: object, text: str) -> None:
    if as_json:
        output.print_json(value)
    else:
        output.print_text(text)
