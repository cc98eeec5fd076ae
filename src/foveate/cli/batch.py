"""`foveate batch`, which asks one question about each of many files."""

import asyncio
import glob
import hashlib
import json
import os
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from foveate.cli import agent_factory, model_options, options, output
from foveate.cli.batch_rows import RowWriter, open_row_writer
from foveate.cli.errors import format_error
from foveate.cli.files import (
    AllowPrivateOption,
    DetailOption,
    EncodingOption,
    PagesOption,
    PasswordOption,
    parse_attachment_options,
    read_attachment,
)
from foveate.core.errors import FoveateError
from foveate.core.messages import Content, RunStatus
from foveate.core.usage import Usage
from foveate.observe.budget import Budget
from foveate.run.batch import BatchItem
from foveate.store.drivers import get_sqlite_path

# After a crash, the repeated command waits this long for the items that were in progress.
_LEASE_SECONDS = 10
_URL_PREFIXES = ("http://", "https://")


def run_batch(
    question: Annotated[str, typer.Argument(help="The question to ask about each file.")],
    paths: Annotated[list[str], typer.Argument(help="Files, directories, glob patterns and URLs.")],
    output_path: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The file to write: CSV if its name ends in .csv, and otherwise JSON Lines.",
        ),
    ],
    schema_path: agent_factory.SchemaOption = None,
    model: model_options.ModelOption = None,
    system: agent_factory.SystemOption = None,
    concurrency: Annotated[
        int, typer.Option(min=1, help="The number of files in progress at once.")
    ] = 8,
    max_cost: Annotated[
        float | None,
        typer.Option(metavar="USD", help="The cost limit of the batch, including earlier calls."),
    ] = None,
    retry_failed: Annotated[
        bool,
        typer.Option("--retry-failed", help="Also repeat the failed files that were billed."),
    ] = False,
    max_tokens: agent_factory.MaxTokensOption = None,
    assignments: model_options.OverridesOption = None,
    detail: DetailOption = None,
    password: PasswordOption = None,
    pages: PagesOption = None,
    encoding: EncodingOption = None,
    allow_private: AllowPrivateOption = False,
    database: options.DatabaseOption = None,
    blobs: options.BlobsOption = None,
    tenant: options.TenantOption = None,
) -> None:
    """Ask a question about each file. Repeat the command to resume."""
    if not question.strip() or os.path.isfile(question):
        raise ValueError(f"The question comes first, then the files, got {question!r}.")
    if max_cost is not None and not max_cost > 0:
        raise ValueError(f"--max-cost must be greater than 0, got {max_cost}.")
    schema = agent_factory.read_schema(schema_path)
    model_name = model_options.resolve_model_name(model)
    sources = _find_sources(paths, output_path, schema_path, database)
    # The output's extension is excluded, so that changing only the format sends no request.
    output_stem = os.path.splitext(os.path.abspath(output_path))[0]
    batch_id = _compute_digest(question, schema, model_name, system, detail, output_stem)
    file_options = parse_attachment_options(detail, password, pages, encoding)
    factory = agent_factory.AgentFactory(max_tokens, assignments, allow_private, database, blobs)

    def load_message(source: str) -> list[Content]:
        return [read_attachment(source, **file_options), question]

    async def execute_batch() -> int:
        agent = await factory.create_agent(
            model_name,
            name="batch",
            prompt=system or "",
            output_type=schema,
            lease_seconds=_LEASE_SECONDS,
        )
        async with agent:
            items = agent.run_batch(
                ((key, partial(load_message, source)) for key, source in sources.items()),
                batch_id=batch_id,
                concurrency=concurrency,
                budget=Budget(max_cost_usd=max_cost, warn_at=()) if max_cost else None,
                tenant_id=tenant,
                retry_failed=retry_failed,
            )
            with open_row_writer(output_path, schema) as write_row:
                return await _write_items(items, sources, write_row)

    if failed_count := asyncio.run(execute_batch()):
        total = output.format_count(len(sources), "file")
        raise FoveateError(f"{failed_count:,} of {total} failed. See the errors in {output_path}.")


async def _write_items(
    items: AsyncGenerator[BatchItem, None], sources: dict[str, str], write_row: RowWriter
) -> int:
    """Write each item's row, display the progress, and return the number of failed items."""
    row_count = failed_count = reused_count = over_budget_count = 0
    usage = Usage()
    cost_usd: float | None = 0.0
    try:
        with output.show_progress("Starting", total=len(sources)) as advance_progress:
            async with aclosing(items):
                async for item in items:
                    write_row(sources[item.key], item)
                    row_count += 1
                    reused_count += item.reused
                    failed_count += item.error is not None
                    usage += item.usage
                    if cost_usd is not None:
                        cost_usd = None if item.cost_usd is None else cost_usd + item.cost_usd
                    if item.status is RunStatus.BUDGET_EXCEEDED:
                        over_budget_count += 1
                    elif item.error:
                        message = f"{sources[item.key]}: {format_error(item.error)}"
                        output.print_diagnostic(message, "yellow")
                    spent = f"{usage.total_tokens:,} tokens"
                    spent = spent if cost_usd is None else output.format_cost(cost_usd)
                    description = f"{spent}, {failed_count:,} failed"
                    advance_progress(description=description)
    except asyncio.CancelledError:
        output.print_diagnostic(
            f"Interrupted after {row_count:,} of {len(sources):,}. Repeat the command to resume."
        )
        raise
    if over_budget_count:
        skipped = output.format_count(over_budget_count, "file")
        message = f"--max-cost stopped {skipped}. Repeat the command with a larger limit."
        output.print_diagnostic(message, "yellow")
    reused = f" ({reused_count:,} from an earlier call)" if reused_count else ""
    rows = output.format_count(row_count, "row")
    output.print_diagnostic(f"{rows}{reused}, {output.format_usage(usage, cost_usd)}")
    return failed_count


def _find_sources(
    arguments: Sequence[str], output_path: Path, schema_path: Path | None, database: str | None
) -> dict[str, str]:
    """Return each distinct path or URL by its key. The key is stored, so it is only a digest."""
    if "-" in arguments:
        raise ValueError("A batch cannot read stdin (-), because it could not be resumed.")
    if any(os.path.realpath(argument) == os.path.realpath(output_path) for argument in arguments):
        raise ValueError(f"--output {output_path} is also an input. Choose another output file.")
    # The command's own files may be in an input directory.
    own_files = [output_path, schema_path]
    if sqlite_path := get_sqlite_path(options.resolve_database_url(database)):
        own_files += [Path(f"{sqlite_path}{suffix}") for suffix in ("", "-wal", "-shm")]
    excluded_paths = {os.path.realpath(path) for path in own_files if path}
    sources: dict[str, str] = {}
    for argument in arguments:
        if argument.lower().startswith(_URL_PREFIXES):
            sources.setdefault(_compute_digest(argument), argument)
            continue
        for path in _expand_argument(argument):
            if os.path.realpath(path) not in excluded_paths:
                sources.setdefault(_compute_digest(os.path.abspath(path)), path)
    if not sources:
        raise ValueError(f"There is no input file in {', '.join(arguments)}.")
    return sources


def _expand_argument(argument: str) -> Iterator[str]:
    """Yield the files that `argument` names. If it matches nothing, it becomes a failed row."""
    matches = [] if os.path.lexists(argument) else sorted(glob.glob(argument, recursive=True))
    for match in matches or [argument]:
        yield from _walk_directory(match) if os.path.isdir(match) else [match]


def _walk_directory(directory: str) -> Iterator[str]:
    """Yield the files below `directory`, except hidden ones, and each unreadable directory."""
    errors: list[OSError] = []
    for parent, directory_names, file_names in os.walk(directory, onerror=errors.append):
        directory_names[:] = sorted(name for name in directory_names if not name.startswith("."))
        paths = (os.path.join(parent, name) for name in sorted(file_names) if name[0] != ".")
        yield from (path for path in paths if os.path.isfile(path) or not os.path.exists(path))
    yield from (error.filename for error in errors)


def _compute_digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]
