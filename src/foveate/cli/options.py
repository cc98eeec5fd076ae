"""The options that several commands share, and the stores and agents that they identify."""

import os
import pkgutil
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from foveate.store import ObjectBlobStore, RunStore
from foveate.store.drivers import get_sqlite_path

if TYPE_CHECKING:
    from foveate.agent import Agent

DatabaseOption = Annotated[
    str | None,
    typer.Option(
        "--database",
        envvar="FOVEATE_DATABASE_URL",
        metavar="URL",
        help="A sqlite:/// or postgresql:// URL. Defaults to a SQLite file in the user data "
        "directory.",
    ),
]
BlobsOption = Annotated[
    str | None,
    typer.Option(
        "--blobs",
        envvar="FOVEATE_BLOB_URL",
        metavar="URL",
        help="The blob store: an s3://, gs://, az:// or file:// URL. Defaults to the database.",
    ),
]
TenantOption = Annotated[
    str | None,
    typer.Option("--tenant", metavar="ID", help="The tenant that owns the runs and attachments."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def resolve_database_url(database: str | None) -> str:
    """Return `database`, or the default SQLite URL after creating its private directory."""
    if database:
        return database
    from platformdirs import user_data_path

    data_directory = user_data_path("foveate", appauthor=False)
    data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return f"sqlite:///{data_directory / 'foveate.db'}"


def create_blob_store(blobs: str | None) -> ObjectBlobStore | None:
    """Return the blob store at the URL `blobs`, or None if blobs are stored in the database."""
    return ObjectBlobStore(blobs) if blobs else None


def open_store(database: str | None, blobs: str | None = None) -> RunStore:
    """Return the existing store that `--database` and `--blobs` identify.

    Raises:
        ValueError: `database` names a SQLite file that does not exist. Without this check,
            SQLite would create an empty database at a mistyped path.
    """
    if database and (path := get_sqlite_path(database)) and not path.exists():
        remedy = "Check --database, or create the database with `foveate db migrate`."
        raise ValueError(f"There is no database at {path}. {remedy}")
    return RunStore(resolve_database_url(database), blob_store=create_blob_store(blobs))


def load_agent(name: str) -> "Agent":
    """Import an agent.

    Args:
        name: A "module:attribute" reference. The module may be in the current directory.

    Raises:
        ValueError: `name` is malformed, cannot be imported, or does not refer to an `Agent`.
    """
    from foveate.agent import Agent  # Most commands that use this module need no agent.

    module, _, attribute = name.partition(":")
    if not module or not attribute:
        raise ValueError(f"The agent must be module:attribute, such as app:agent, got {name!r}.")
    sys.path.insert(0, os.getcwd())
    try:
        agent = pkgutil.resolve_name(f"{module.removesuffix('.py')}:{attribute}")
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot load {name}: {error}") from None
    if not isinstance(agent, Agent):
        raise ValueError(f"{name} must be an Agent, got {type(agent).__name__}.")
    return agent
