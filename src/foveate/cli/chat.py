"""`foveate chat`, an interactive conversation."""

import asyncio
import os
import re
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from foveate.agent import Agent
from foveate.cli import agent_factory, model_options, options, output
from foveate.cli.errors import format_error
from foveate.cli.files import (
    AllowPrivateOption,
    DetailOption,
    GeneratedFilesOption,
    PasswordOption,
    read_attachment,
    validate_attachment,
)
from foveate.cli.runs import read_start_entry
from foveate.concurrency.calls import close_resources
from foveate.core.attachments import Attachment
from foveate.core.errors import FoveateError, RunNotFoundError
from foveate.core.messages import RunStatus
from foveate.store import RunStore

# Stored with each run, both as the agent's name and as the metadata key of its settings.
_AGENT_NAME = "chat"
_CONVERSATION_METADATA = {"command": "chat"}
_MAX_HISTORY_RUNS = 100
_COMMANDS = {
    "/attach": "Attach a path or URL to the next message. Without one, list the attachments.",
    "/detach": "Remove the attachments of the next message.",
    "/model": "Continue with another VENDOR:MODEL. Without one, print the current model.",
    "/new": "Start a new conversation.",
    "/help": "List the commands.",
    "/exit": "End the session. Ctrl-D does the same.",
}


def run_chat(
    files: Annotated[
        list[str] | None, typer.Argument(help="Paths or URLs to attach to the first message.")
    ] = None,
    model: model_options.ModelOption = None,
    system: agent_factory.SystemOption = None,
    continue_latest: Annotated[
        bool, typer.Option("--continue", "-c", help="Continue the latest chat.")
    ] = False,
    mcp_servers: agent_factory.McpOption = None,
    max_tokens: agent_factory.MaxTokensOption = None,
    assignments: model_options.OverridesOption = None,
    detail: DetailOption = None,
    password: PasswordOption = None,
    allow_private: AllowPrivateOption = False,
    output_directory: GeneratedFilesOption = None,
    database: options.DatabaseOption = None,
    blobs: options.BlobsOption = None,
    tenant: options.TenantOption = None,
) -> None:
    """Chat with a model, and attach files with /attach."""
    if output_directory:  # An invalid directory must fail before a request is billed.
        output_directory.mkdir(parents=True, exist_ok=True)
    servers = agent_factory.create_mcp_servers(mcp_servers)
    factory = agent_factory.AgentFactory(
        max_tokens, assignments, allow_private, database, blobs, servers
    )

    async def create_session() -> _ChatSession:
        conversation_id, settings = uuid.uuid4().hex, dict[str, str]()
        if continue_latest:
            async with options.open_store(database, blobs) as store:
                conversation_id, settings = await _find_latest_chat(store, tenant)
        model_name = model_options.resolve_model_name(model, settings.get("model"))
        prompt = settings.get("system", "") if system is None else system
        agent = await factory.create_agent(model_name, name=_AGENT_NAME, prompt=prompt)
        return _ChatSession(
            agent,
            conversation_id=conversation_id,
            model_name=model_name,
            prompt=prompt,
            tenant=tenant,
            output_directory=output_directory,
            read_attachment=partial(read_attachment, detail=detail, password=password),
            factory=factory,
        )

    # Ctrl-C cancels only the current call of `runner.run`, so the session outlives it.
    with asyncio.Runner() as runner:
        session = runner.run(create_session())
        try:
            for source in files or ():
                runner.run(session.attach_file(source))
            if sys.stdin.isatty():
                _run_interactively(runner, session)
            else:  # A script must not continue after a failed line, so errors propagate.
                for line in sys.stdin:
                    if not runner.run(session.handle_line(line)):
                        break
        finally:
            runner.run(session.aclose())


def _run_interactively(runner: asyncio.Runner, session: "_ChatSession") -> None:
    from foveate.cli.line_editor import LineEditor

    editor = LineEditor(_COMMANDS, runner.run(session.load_input_history()))
    runner.run(session.handle_line("/model"))
    output.print_diagnostic("/help lists the commands. Alt-Enter inserts a line break.")
    while (line := runner.run(editor.read_line())) is not None:
        try:
            with suppress(KeyboardInterrupt):
                if not runner.run(session.handle_line(line)):
                    return
        except (FoveateError, ValueError, OSError) as error:
            output.print_diagnostic(f"error: {format_error(error)}", "red")


async def _find_latest_chat(store: RunStore, tenant: str | None) -> tuple[str, dict[str, str]]:
    """Return the conversation's id, and the model and system prompt of its last turn."""
    latest = await store.list_conversations(
        tenant_id=tenant, metadata=_CONVERSATION_METADATA, limit=1
    )
    if not latest:
        raise RunNotFoundError("There is no earlier chat in this store. Omit --continue.")
    last_run = await store.get_run(latest[0].last_run_id, tenant_id=tenant)
    return latest[0].conversation_id, last_run.metadata.get(_AGENT_NAME, {})


class _ChatSession:
    """The conversation, model and pending attachments of one `foveate chat`."""

    def __init__(
        self,
        agent: Agent,
        *,
        conversation_id: str,
        model_name: str,
        prompt: str,
        tenant: str | None,
        output_directory: Path | None,
        read_attachment: Callable[[str], Attachment],
        factory: agent_factory.AgentFactory,
    ) -> None:
        self._original_agent = self._agent = agent
        self._conversation_id, self._model_name, self._prompt = conversation_id, model_name, prompt
        self._tenant, self._output_directory = tenant, output_directory
        self._read_attachment, self._factory = read_attachment, factory
        self._attachments: list[Attachment] = []

    async def handle_line(self, line: str) -> bool:
        """Execute a command or send a message. Return whether the session continues."""
        command, _, argument = line.strip().partition(" ")
        argument = argument.strip()
        match command:
            case "":
                pass
            case "/exit" | "/quit":
                return False
            case "/attach":
                if argument:
                    await self.attach_file(_unquote_path(argument))
                names = ", ".join(file.name or "a URL" for file in self._attachments)
                output.print_diagnostic(f"Attached to the next message: {names or 'nothing'}")
            case "/detach":
                self._attachments.clear()
            case "/model":
                if argument:
                    await self._switch_model(argument)
                output.print_diagnostic(f"Model: {await self._format_model_name()}")
            case "/new":
                self._conversation_id = uuid.uuid4().hex
                output.print_diagnostic("Started a new conversation.")
            case "/help":
                for name, description in _COMMANDS.items():
                    output.print_diagnostic(f"{name}: {description}", "")
            case _ if command.startswith("/") and command[1:].isalpha():
                raise ValueError(f"There is no command {command}. Use {', '.join(_COMMANDS)}.")
            case _:
                await self._send_message(line.strip("\r\n"))
        return True

    async def attach_file(self, source: str) -> None:
        if source == "-":
            raise ValueError("Stdin (-) cannot be attached, because the chat reads it.")
        attachment = self._read_attachment(source)
        await validate_attachment(attachment)
        self._attachments.append(attachment)

    async def load_input_history(self) -> list[str]:
        """Return earlier messages from the store, so that deleting a run also erases its line."""
        store = self._agent.store
        runs = await store.list_runs(
            tenant_id=self._tenant, agent=_AGENT_NAME, limit=_MAX_HISTORY_RUNS
        )
        return [(await read_start_entry(store, run)).input.text for run in reversed(runs)]

    async def aclose(self) -> None:
        await self._close_switched_provider()
        await self._original_agent.aclose()

    async def _switch_model(self, model_name: str) -> None:
        agent_options = await self._factory.resolve_model_options(model_name)
        agent = self._original_agent.with_options(**agent_options)
        await self._close_switched_provider()
        self._agent, self._model_name = agent, model_name

    async def _close_switched_provider(self) -> None:
        if self._agent is not self._original_agent:
            await close_resources(self._agent.provider)

    async def _format_model_name(self) -> str:
        profile = await self._agent.provider.profile()
        return agent_factory.format_model_name(self._model_name, profile)

    async def _send_message(self, text: str) -> None:
        from foveate.cli.markdown_printer import MarkdownPrinter

        agent, model_name = self._agent, await self._format_model_name()
        await self._cancel_abandoned_turn()
        stream = agent.stream(
            [*self._attachments, text],
            conversation_id=self._conversation_id,
            tenant_id=self._tenant,
            metadata=_CONVERSATION_METADATA
            | {_AGENT_NAME: {"model": model_name, "system": self._prompt}},
        )
        printer = MarkdownPrinter(
            streams_text=sys.stdout.isatty(),
            quiet=False,
            shows_spinner=not model_name.startswith("local:"),
        )
        try:
            result = await printer.consume_stream(stream)
        finally:
            # If no run was stored, the attachments remain for /model or /detach.
            with suppress(RunNotFoundError):
                await agent.store.get_run(stream.run_id, tenant_id=self._tenant)
                self._attachments.clear()
        if not printer.streams_text and result.answer:
            print(output.format_for_stdout(result.answer).rstrip("\n"))
        await printer.report_generated_files(
            agent.blobs, result, self._tenant, self._output_directory
        )
        printer.print_diagnostic(output.format_usage(result.usage, result.cost_usd))
        if result.status is not RunStatus.SUCCESS:
            raise FoveateError(f"The run ended with status {result.status}. {result.error or ''}")

    async def _cancel_abandoned_turn(self) -> None:
        """A turn whose process was killed would otherwise block the conversation."""
        for run in await self._agent.store.list_runs(
            tenant_id=self._tenant, conversation_id=self._conversation_id, abandoned=True
        ):
            await self._agent.cancel(run.run_id, tenant_id=self._tenant)


def _unquote_path(argument: str) -> str:
    """Accept a path as typed, or with the quoting that a terminal adds to a dropped file."""
    candidates = (argument, argument.strip("'\""), re.sub(r"\\(.)", r"\1", argument))
    return next(filter(os.path.exists, map(os.path.expanduser, candidates)), candidates[1])
