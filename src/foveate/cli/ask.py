"""`foveate ask`, which runs one turn of a conversation."""

import asyncio
import os
import re
import sys
import threading
import uuid
from typing import Annotated

import typer

from foveate.agent import RunOptions
from foveate.cli import agent_factory, model_options, options, output
from foveate.cli.files import (
    AllowPrivateOption,
    DetailOption,
    EncodingOption,
    GeneratedFilesOption,
    PagesOption,
    PasswordOption,
    parse_attachment_options,
    read_attachment,
    validate_attachment,
)
from foveate.cli.run_printer import RunPrinter
from foveate.cli.runs import find_run
from foveate.core.attachments import AttachmentOptions
from foveate.core.errors import FoveateError
from foveate.core.messages import ANSWERED_STATUSES, Content, RunStatus
from foveate.media import formats
from foveate.observe.cost import load_prices
from foveate.run.result import RunResult
from foveate.store import RunStore

# Stored with each run, both as the agent's name and as the metadata key of its settings.
_AGENT_NAME = "ask"


def ask(
    question: Annotated[
        str, typer.Argument(help="The question, or - to read it from stdin.")
    ] = "-",
    files: Annotated[
        list[str] | None,
        typer.Argument(help="Paths, URLs, or - for stdin. If omitted, piped input is attached."),
    ] = None,
    model: model_options.ModelOption = None,
    system: agent_factory.SystemOption = None,
    schema_path: agent_factory.SchemaOption = None,
    continue_latest: Annotated[
        bool, typer.Option("--continue", "-c", help="Continue the latest conversation.")
    ] = False,
    run_id: Annotated[
        str | None,
        typer.Option("--run", metavar="ID", help="Continue the conversation from this run."),
    ] = None,
    mcp_servers: agent_factory.McpOption = None,
    max_tokens: agent_factory.MaxTokensOption = None,
    assignments: model_options.OverridesOption = None,
    as_json: options.JsonOption = False,
    quiet: Annotated[
        bool, typer.Option("--quiet", "-q", help="Print only errors to stderr.")
    ] = False,
    detail: DetailOption = None,
    password: PasswordOption = None,
    pages: PagesOption = None,
    encoding: EncodingOption = None,
    allow_private: AllowPrivateOption = False,
    output_directory: GeneratedFilesOption = None,
    database: options.DatabaseOption = None,
    blobs: options.BlobsOption = None,
    tenant: options.TenantOption = None,
) -> None:
    """Ask a model about files, and store the run."""
    schema = agent_factory.read_schema(schema_path)
    file_options = parse_attachment_options(detail, password, pages, encoding)
    # The price list loads while a worker process starts, or while the model answers.
    threading.Thread(target=load_prices, daemon=True).start()
    message = _build_message(question, files or [], file_options)
    if output_directory:  # An invalid directory must fail before the request is billed.
        output_directory.mkdir(parents=True, exist_ok=True)
    servers = agent_factory.create_mcp_servers(mcp_servers)
    factory = agent_factory.AgentFactory(
        max_tokens, assignments, allow_private, database, blobs, servers
    )

    async def run_turn() -> RunResult:
        run_options: RunOptions = {"conversation_id": uuid.uuid4().hex}
        previous_settings: dict[str, str] = {}
        if run_id is not None or continue_latest:
            async with options.open_store(database, blobs) as store:
                run_options, previous_settings = await _load_conversation(store, run_id, tenant)
        model_name = model_options.resolve_model_name(model, previous_settings.get("model"))
        prompt = previous_settings.get("system", "") if system is None else system
        agent = await factory.create_agent(
            model_name, name=_AGENT_NAME, prompt=prompt, output_type=schema
        )
        async with agent:
            profile = await agent.provider.profile()
            settings = {
                "model": agent_factory.format_model_name(model_name, profile),
                "system": prompt,
            }
            run_options |= {"tenant_id": tenant, "metadata": {_AGENT_NAME: settings}}
            stream = agent.stream(message, **run_options)
            printer = RunPrinter(
                streams_text=sys.stdout.isatty() and not as_json and schema is None,
                quiet=quiet,
                # A local model displays its own progress bars while it downloads and loads.
                shows_spinner=profile.vendor != "local",
            )
            result = await printer.consume_stream(stream)
            await printer.report_generated_files(agent.blobs, result, tenant, output_directory)
        if as_json:
            output.print_json({"model": profile.key} | result.to_dict())
            return result
        if schema is not None:
            if result.status is RunStatus.SUCCESS:
                output.print_json(result.output)
        elif not printer.streams_text and result.status in ANSWERED_STATUSES:
            print(output.format_for_stdout(result.answer).rstrip("\n"))
        usage = output.format_usage(result.usage, result.cost_usd)
        printer.print_diagnostic(f"{settings['model']}, {usage}, run {result.run_id}")
        return result

    result = asyncio.run(run_turn())
    if result.declined:
        raise FoveateError("The model declined to answer. Reword the question, or change --model.")
    if result.status is RunStatus.INCOMPLETE and result.stop_reason == "max_tokens":
        raise FoveateError(f"{result.error} Raise --max-tokens, or continue with --continue.")
    if result.status is not RunStatus.SUCCESS:
        raise FoveateError(f"The run ended with status {result.status}. {result.error or ''}")


def _build_message(
    question: str, sources: list[str], file_options: AttachmentOptions
) -> list[Content]:
    stdin_is_piped = sys.stdin is not None and not sys.stdin.isatty()
    if [question, *sources].count("-") > 1:
        raise ValueError("Stdin (-) can be read only once, as the question or as one file.")
    if question == "-" and not stdin_is_piped:
        raise ValueError('A question is required: foveate ask "What is the total?" receipt.jpg')
    if os.path.splitext(question)[1] and os.path.isfile(question):
        raise ValueError(f"{question} is a file. The question comes first, then the files.")
    attachments = [read_attachment(source, **file_options) for source in sources]
    for attachment in attachments:
        asyncio.run(validate_attachment(attachment))
    if question == "-":
        stdin = read_attachment("-", **file_options)
        text = stdin.data.decode(stdin.encoding or "utf-8-sig", errors="replace")
        is_text = not formats.detect_format(stdin.data) and not re.search("[\0\ufffd]", text)
        return [*attachments, text.strip() if is_text else stdin]
    # Like cat, do not read stdin when files are named: an enclosing shell loop may be reading it.
    if stdin_is_piped and not attachments:
        stdin = read_attachment("-", **file_options)
        attachments = [stdin] if stdin.data else []
    return [*attachments, question]


async def _load_conversation(
    store: RunStore, run_id: str | None, tenant: str | None
) -> tuple[RunOptions, dict[str, str]]:
    """Return the options that continue from a run, and that run's model and system prompt."""
    run = await find_run(store, run_id, tenant, agent=_AGENT_NAME)
    is_own_run = run.agent == _AGENT_NAME
    settings = run.metadata.get(_AGENT_NAME, {}) if is_own_run else {}
    if is_own_run and run.conversation_id and run.status.finished:
        last_turn = await store.journal.find_last_turn(tenant, run.conversation_id)
        if last_turn and last_turn.run_id == run.run_id:
            return {"conversation_id": run.conversation_id}, settings
    # Any other run, such as one from format version 1, begins a new conversation.
    runs = [*await store.journal.load_chain(tenant, run.run_id), run.run_id]
    return {"conversation_id": uuid.uuid4().hex, "runs": runs}, settings
