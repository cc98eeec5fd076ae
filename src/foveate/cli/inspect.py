"""`foveate inspect`, which converts files for a model without sending a request."""

import asyncio
import time
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from msgspec import Struct, field

from foveate.attachments.constraints import ModelConstraints
from foveate.attachments.pipeline import AttachmentPipeline
from foveate.cli import model_options, options, output
from foveate.cli.errors import format_error
from foveate.cli.files import (
    AllowPrivateOption,
    DetailOption,
    EncodingOption,
    PagesOption,
    PasswordOption,
    parse_attachment_options,
    read_attachment,
    save_file,
)
from foveate.core.attachments import Attachment, MediaRef
from foveate.core.errors import FoveateError, InvalidMediaError
from foveate.core.policy import MediaPolicy
from foveate.core.profile import Profile
from foveate.core.renditions import Rendition, RenditionChange
from foveate.core.usage import Usage, UsageRecord
from foveate.llm import resolve_provider
from foveate.observe.cost import calculate_cost, load_prices

_MAX_LISTED_RENDITIONS = 12


class FileReport(Struct):
    """The result of inspecting one file. The encoded field names are part of `--json`.

    Attributes:
        file: The command-line argument.
        id: The attachment's id.
        original: The properties of the file before conversion.
        renditions: What the model would receive.
        changes: How and why the renditions differ from the original.
        tokens: The estimated input tokens, or None if the model's image formula is unknown.
        cost_usd: The price of `tokens`, or None if it is unknown.
        written: The paths that `--out` wrote.
        error: The reason that the file could not be converted.
    """

    file: str
    id: str | None = None
    original: MediaRef | None = None
    renditions: list[Rendition] = field(default_factory=list, name="pieces")
    changes: list[RenditionChange] = field(default_factory=list)
    tokens: int | None = None
    cost_usd: float | None = None
    written: list[str] = field(default_factory=list)
    error: str | None = None


def inspect(
    files: Annotated[list[str], typer.Argument(help="Paths, URLs, or - for stdin.")],
    model: model_options.ModelOption = None,
    assignments: model_options.OverridesOption = None,
    as_json: options.JsonOption = False,
    detail: DetailOption = None,
    password: PasswordOption = None,
    pages: PagesOption = None,
    encoding: EncodingOption = None,
    allow_private: AllowPrivateOption = False,
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", metavar="DIR", help="Write the converted files to this directory."),
    ] = None,
) -> None:
    """Show what a model would receive for each file, and its cost.

    The command needs no API key and sends no request to the model.
    """
    # Every provider that can be selected by name has a profile that needs no request.
    provider = resolve_provider(model_options.resolve_model_name(model))
    profile: Profile = cast(Any, provider).known_profile
    overrides = model_options.parse_overrides(assignments)
    policy = model_options.build_media_policy(profile, overrides, allow_private)
    constraints = ModelConstraints(profile, policy)
    reports = [
        FileReport(source[:40] if source.startswith("data:") else source) for source in files
    ]
    file_options = parse_attachment_options(detail, password, pages, encoding)
    unreadable_paths = set()
    with output.show_progress("Preparing", len(files)) as advance_progress:
        for source, report in zip(files, reports, strict=True):
            try:
                attachment = read_attachment(source, **file_options)
                asyncio.run(
                    _inspect_file(report, attachment, policy, constraints, output_directory)
                )
            except FoveateError as error:
                report.error = format_error(error)
                if isinstance(error, InvalidMediaError) and error.reason == "path":
                    unreadable_paths.add(report.file)
            advance_progress()
    model_name = f"{profile.vendor}:{profile.model}"
    if as_json:
        output.print_json({"model": model_name, "files": reports})
    else:
        for report in reports:
            if report.error:
                # The error for an unreadable path already contains the file's name.
                prefix = "" if report.file in unreadable_paths else f"{report.file}: "
                output.print_diagnostic(f"error: {prefix}{report.error}", "red")
            elif report.original:
                _print_report(report, report.original)
        _print_total(model_name, reports, constraints.profile)
    if any(report.error for report in reports):
        raise typer.Exit(1)


async def _inspect_file(
    report: FileReport,
    attachment: Attachment,
    policy: MediaPolicy,
    model: ModelConstraints,
    output_directory: Path | None,
) -> None:
    """Convert `attachment`, and fill in `report` as each step completes."""
    # The price list takes about as long to import as a worker process takes to start.
    prices_loaded = asyncio.create_task(asyncio.to_thread(load_prices))
    pipeline = AttachmentPipeline(model, policy)
    ref = await pipeline.create_ingestor().ingest_attachment(attachment, "user")
    report.id, report.original = ref.id, ref
    rendition_set, blobs = await pipeline.convert_file(ref)
    report.renditions, report.changes = list(rendition_set.renditions), rendition_set.list_changes()
    await prices_loaded
    profile = model.profile
    if profile.sizing.count_tokens(1, 1) or all(
        rendition.kind != "image" for rendition in report.renditions
    ):
        report.tokens = sum(
            rendition.estimate_tokens(profile, ref.detail) for rendition in report.renditions
        )
        report.cost_usd = _estimate_cost(profile, report.tokens)
    if output_directory:
        for number, rendition in enumerate(report.renditions, 1):
            stem = f"{ref.id}-{number:03}"
            path = save_file(output_directory, stem, rendition.media_type, blobs[rendition.sha256])
            report.written.append(str(path))


def _estimate_cost(profile: Profile, token_count: int) -> float | None:
    """Price a first request, which writes its input to the prompt cache, often at a premium."""
    usage = Usage(cache_creation_input_tokens=token_count)
    return calculate_cost(UsageRecord(profile.vendor, profile.model, time.time(), usage))


def _print_report(report: FileReport, original: MediaRef) -> None:
    def print_field(label: str, text: str, style: str = "") -> None:
        output.print_text(f"  {label:<8}{output.format_single_line(text)}", style)

    output.print_text(output.format_single_line(f"{report.file} ({original.id})"), "bold")
    print_field("input", output.format_media(original))
    for rendition in report.renditions[:_MAX_LISTED_RENDITIONS]:
        is_unchanged = rendition.sha256 == original.sha256
        print_field("sent", "unchanged" if is_unchanged else output.format_media(rendition))
    if unlisted := report.renditions[_MAX_LISTED_RENDITIONS:]:
        print_field("", f"and {len(unlisted):,} more")
    for change in report.changes:
        print_field("reason", change.message, "yellow")
    print_field("cost", _format_estimate([report]))
    if report.written:
        first_path, *other_paths = report.written
        print_field("wrote", first_path + (f" and {len(other_paths):,} more" * bool(other_paths)))
    output.print_text("")


def _print_total(model_name: str, reports: list[FileReport], profile: Profile) -> None:
    if converted := [report for report in reports if not report.error]:
        file_count = output.format_count(len(converted), "file")
        output.print_text(f"{file_count} for {model_name}: {_format_estimate(converted)}", "bold")
        if profile.vision == "unknown":
            output.print_diagnostic(
                "It is unknown whether this model supports images. Test it with `foveate doctor`."
            )


def _format_estimate(reports: list[FileReport]) -> str:
    if any(report.tokens is None for report in reports):
        return "an unknown number of tokens"
    tokens = output.format_count(sum(report.tokens or 0 for report in reports), "token")
    if any(report.cost_usd is None for report in reports):
        return f"about {tokens}"
    cost = output.format_cost(sum(report.cost_usd or 0 for report in reports))
    return f"about {tokens}, {cost}"
