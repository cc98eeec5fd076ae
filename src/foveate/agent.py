"""`Agent`: the configuration, and the methods that start, continue and stop a run."""

import asyncio
import copy
import dataclasses
import re
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypedDict, Unpack

from foveate.concurrency.background_loop import run_blocking
from foveate.concurrency.pacing import run_first_gc
from foveate.core.attachments import ExportedAttachment
from foveate.core.messages import (
    ChatMessage,
    ContextBlock,
    Message,
    ToolResult,
    UserInput,
    to_contents,
)
from foveate.core.policy import MediaPolicy
from foveate.core.request import Provider
from foveate.guardrails.types import Guardrail
from foveate.media import preload_image_support
from foveate.observe.budget import Budget
from foveate.observe.cost import PriceTable
from foveate.run import commands, submissions
from foveate.run.batch import Batch, BatchInputs, BatchItem
from foveate.run.commands import RunCommand
from foveate.run.config import AgentCaches, AgentConfig, Compaction
from foveate.run.event_dispatch import EventDispatcher, Notifier
from foveate.run.handle import Run
from foveate.run.lifecycle import RunExecutor
from foveate.run.options import AgentOptions, convert_options
from foveate.run.result import RunResult
from foveate.run.run_input import RunInput
from foveate.run.stream import RunStream
from foveate.run.structured_output import StructuredOutput
from foveate.run.subagent import create_subagent_tool
from foveate.store import Blobs, BlobStore, RunStore
from foveate.tools.context import ToolCallContext, ToolResultContext
from foveate.tools.tool import Tool, ToolSource


class RunOptions(TypedDict, total=False):
    """The keyword arguments of `Agent.run`, `run_sync`, `stream` and `create_run`.

    Attributes:
        history: Earlier turns that the application stores itself.
        runs: The ids of earlier runs to replay in full, before `history`.
        conversation_id: The conversation to which the run is appended. Its first run creates it.
        replaces_run_id: A turn of that conversation, whose position this run takes. That turn and
            the later ones leave the current branch, and stay readable.
        context: Text for this run only.
        tenant_id: The tenant that owns the run and its attachments.
        run_id: A custom id. Repeating it with the same input continues or returns that run.
        metadata: JSON data that is stored with the run, and by which runs can be filtered.
    """

    history: Sequence[ChatMessage | Message] | None
    runs: Sequence[str] | None
    conversation_id: str | None
    replaces_run_id: str | None
    context: Sequence[ContextBlock] | None
    tenant_id: str | None
    run_id: str | None
    metadata: Mapping[str, Any] | None


class Agent:
    """A model, its tools and a store. One agent can execute many runs concurrently.

    Args:
        provider: A provider, or a name such as "anthropic:claude-sonnet-4-6".
        name: The name that is stored with each run.
        prompt: The system prompt.
        tools: Functions, `@tool` objects, and tool sources such as `MCPServer`.
        output_type: Any type that pydantic can validate, or a JSON Schema as a dict. The answer is
            parsed into `result.output`.
        max_iterations: The limit on model replies in one run.
        database_url: A `sqlite:///` or `postgresql://` URL. By default runs are kept in memory.
        blob_store: Where attachments are stored. By default they are stored in the database.
        media: Controls how attachments are ingested, converted and sent.
        guardrails: Scanners for text and images.
        budget: Token and cost limits for each run.
        prices: Prices that take precedence over the published ones.
        compaction: How to summarise text that exceeds the context window. False disables it.
        notifiers: Functions that receive every `RunEvent`.
        before_tool: A hook that may allow, deny or substitute a tool call, or require approval.
        before_model: A hook that may edit the messages of one request. If it requires a second
            argument, that is a context with `deps`, `metadata`, `run_id` and `tenant_id`.
        tool_result_transform: A hook that may replace a tool's result.
        loop: An async function of a `Run`, which replaces the default loop.
        lease_seconds: How long after its owner's crash a run can be resumed by another process.
        deps: Any object, which tools and tool hooks receive as `context.deps`. It is never stored.

    Attributes:
        name: The agent's name.
        provider: The resolved provider.
        store: The store of runs and attachments.

    Raises:
        ValueError: If a number is out of range, or `provider` or `database_url` is invalid.
        TypeError: If an argument has the wrong type.
    """

    def __init__(
        self,
        provider: Provider | str,
        *,
        name: str = "agent",
        prompt: str = "",
        tools: Sequence[Tool | ToolSource | Callable[..., Any]] = (),
        output_type: Any = None,
        max_iterations: int = 100,
        database_url: str | None = None,
        blob_store: BlobStore | None = None,
        media: MediaPolicy | None = None,
        guardrails: Sequence[Guardrail] = (),
        budget: Budget | None = None,
        prices: PriceTable | None = None,
        compaction: Compaction | bool = True,
        notifiers: Sequence[Notifier] = (),
        before_tool: Callable[[ToolCallContext], Any] | None = None,
        before_model: Callable[..., Any] | None = None,
        tool_result_transform: Callable[[ToolResultContext], Any] | None = None,
        loop: Callable[[Run], Awaitable[object]] | None = None,
        lease_seconds: float = 30,
        deps: Any = None,
    ) -> None:
        if lease_seconds <= 0:
            raise ValueError(f"lease_seconds must be greater than 0, got {lease_seconds}.")
        options = AgentOptions(
            provider=provider,
            prompt=prompt,
            tools=tools,
            output_type=output_type,
            max_iterations=max_iterations,
            media=media,
            guardrails=guardrails,
            budget=budget,
            prices=prices,
            compaction=compaction,
            notifiers=notifiers,
            before_tool=before_tool,
            before_model=before_model,
            tool_result_transform=tool_result_transform,
            deps=deps,
        )
        self._caches = AgentCaches()
        fields = convert_options(options, self._caches)
        self.name = name
        self.store = RunStore(database_url, blob_store=blob_store)
        self._active_streams: set[RunStream] = set()
        self._is_copy = False
        self._config = AgentConfig(
            name=name, store=self.store, loop=loop, lease_seconds=lease_seconds, **fields
        )
        self.provider = self._config.provider
        # Otherwise the first image imports Pillow on a thread, holding the GIL in mid-run.
        preload_image_support()
        run_first_gc()

    @property
    def output(self) -> StructuredOutput | None:
        """The schema and parser of `output_type`."""
        return self._config.output

    @property
    def blobs(self) -> Blobs:
        """Reads, purges and collects stored attachments."""
        return self.store.blobs

    def with_options(self, **options: Unpack[AgentOptions]) -> Self:
        """Return a copy with other options, which shares the store, connections and caches.

        A copy is cheap enough to create for each request, and does not need to be closed.

        Args:
            **options: Any argument of `Agent` except `name`, `database_url`, `blob_store`, `loop`
                and `lease_seconds`. Each replaces this agent's value. A `provider` or `prompt`
                also replaces the one that a continued run began with.

        Returns:
            The copy. This agent is unchanged.

        Raises:
            ValueError: If a number is out of range, or `provider` is invalid.
            TypeError: If an option is unknown or has the wrong type.
        """
        agent = copy.copy(self)
        agent._config = dataclasses.replace(
            self._config,
            overridden_options=self._config.overridden_options.union(options),
            **convert_options(options, self._caches),
        )
        agent.provider, agent._is_copy = agent._config.provider, True
        return agent

    async def run(self, user_input: UserInput, **options: Unpack[RunOptions]) -> RunResult:
        """Send a message, and execute the run until it pauses or ends.

        Args:
            user_input: Text, an attachment, or a list of both in reading order.
            **options: `conversation_id`, `replaces_run_id`, `history`, `runs`, `context`,
                `tenant_id`, `run_id` and `metadata`.

        Returns:
            The result. Check its `status`.

        Raises:
            InvalidMediaError: If a new attachment is unusable. Nothing is stored.
            MediaLimitError: If the new attachments exceed a limit.
            UnsupportedModalityError: If the model accepts no representation of a new attachment.
            ProviderError: If the model's endpoint failed.
            RunConflictError: If `run_id` was already used with a different input.
            RunBusyError: If another caller is executing the run with this `run_id`, or the
                conversation's last turn is still running.
            RunStateError: If the conversation's last turn is paused.
        """
        return await self.stream(user_input, **options).drain()

    def run_sync(self, user_input: UserInput, **options: Unpack[RunOptions]) -> RunResult:
        """Call `run` from synchronous code, including a notebook.

        Args:
            user_input: As for `run`.
            **options: As for `run`.

        Returns:
            The result.

        Raises:
            FoveateError: As for `run`.
        """
        return run_blocking(self.run(user_input, **options))

    def stream(self, user_input: UserInput, **options: Unpack[RunOptions]) -> RunStream:
        """Send a message, and stream the run's events.

        Args:
            user_input: As for `run`.
            **options: As for `run`.

        Returns:
            A stream that starts the run when it is iterated, and raises the errors of `run`.
        """
        command = _create_start_command(user_input, options)
        return self._create_stream(options.get("run_id"), options.get("tenant_id"), command)

    def run_batch(
        self,
        inputs: BatchInputs,
        *,
        batch_id: str,
        concurrency: int = 8,
        budget: Budget | None = None,
        tenant_id: str | None = None,
        retry_failed: bool = False,
    ) -> AsyncGenerator[BatchItem, None]:
        """Execute one run for each input, and yield each outcome as it becomes available.

        Repeating the call with the same `batch_id` yields finished items from the store, and
        continues the others. Leaving the iteration early suspends the items in progress.

        Args:
            inputs: A mapping, or a sync or async iterable of `(key, input)` tuples, which is read
                lazily. An input is a message as for `run`, in which a `Path` is attached, or a
                function that returns one. An error in loading it fails only that item.
            batch_id: The batch's name, which is stored in each run's metadata.
            concurrency: The number of items in progress at once.
            budget: The limit for the whole batch, including earlier calls with this `batch_id`.
            tenant_id: The tenant that owns the runs.
            retry_failed: Also repeat the items whose failure was billed, such as an invalid answer.

        Returns:
            An async iterator of one `BatchItem` for each input, in order of completion.

        Raises:
            ValueError: If `batch_id`, `concurrency` or `tenant_id` is invalid.
            StoreError: During iteration, if the store fails.
            UnpricedModelError: During iteration, if a cost limit cannot be enforced.
        """
        batch = Batch(
            self._config,
            self._caches,
            self._active_streams,
            batch_id=batch_id,
            concurrency=concurrency,
            budget=budget,
            tenant_id=tenant_id,
            retry_failed=retry_failed,
        )
        return batch.iter_items(inputs)

    async def create_run(self, user_input: UserInput, **options: Unpack[RunOptions]) -> str:
        """Validate and store a message without calling the model, for a worker to `resume`.

        Args:
            user_input: As for `run`.
            **options: As for `run`.

        Returns:
            The run's id.

        Raises:
            FoveateError: As for `run`, if the input is invalid.
        """
        if (run_id := options.get("run_id")) is None:
            run_id = uuid.uuid4().hex
        command, tenant_id = (
            _create_start_command(user_input, options, queued=True),
            options.get("tenant_id"),
        )
        async with EventDispatcher(self._config.notifiers) as on_event:
            executor = RunExecutor(self._config, self._caches, run_id, tenant_id, on_event)
            await executor.execute(command, run_loop=False)
        return run_id

    async def get_result(self, run_id: str, *, tenant_id: str | None = None) -> RunResult:
        """Read a run's current state without continuing it.

        Args:
            run_id: The run to read.
            tenant_id: The tenant that owns the run.

        Returns:
            The result, whose status may be `running`.

        Raises:
            RunNotFoundError: If the tenant has no such run.
        """
        return await RunExecutor(self._config, self._caches, run_id, tenant_id).load_result()

    async def export_attachment(
        self, run_id: str, attachment_id: str, *, tenant_id: str | None = None
    ) -> ExportedAttachment:
        """Convert a run's attachment for a third party: without metadata, scanned and masked.

        Args:
            run_id: A run whose conversation contains the attachment.
            attachment_id: The attachment's id.
            tenant_id: The tenant that owns the run.

        Returns:
            The converted files, and how they differ from the original.

        Raises:
            RunNotFoundError: If the tenant has no such run.
            LookupError: If the attachment is unknown, purged or removed by a guardrail.
            FoveateError: If the attachment cannot be read or converted.
        """
        executor = RunExecutor(self._config, self._caches, run_id, tenant_id)
        return await executor.export_attachment(attachment_id)

    async def resume(
        self, run_id: str, *, user_input: UserInput | None = None, tenant_id: str | None = None
    ) -> RunResult:
        """Continue a run whose owner has stopped, or that ended on a transient provider error.

        Args:
            run_id: The run to continue.
            user_input: If given, this call is equivalent to `submit_input`.
            tenant_id: The tenant that owns the run.

        Returns:
            The result. A run with any other status is returned unchanged.

        Raises:
            RunNotFoundError: If the tenant has no such run.
            RunBusyError: If the owner's lease has not expired.
        """
        stream = self.resume_stream(run_id, user_input=user_input, tenant_id=tenant_id)
        return await stream.drain()

    def resume_stream(
        self, run_id: str, *, user_input: UserInput | None = None, tenant_id: str | None = None
    ) -> RunStream:
        """The streaming form of `resume`, with the same arguments and errors.

        Args:
            run_id: The id of the run.
            user_input: The user's message.
            tenant_id: The tenant that owns the run.

        Returns:
            A stream of the run's new events.
        """
        if user_input is not None:
            return self.submit_input_stream(run_id, user_input, tenant_id=tenant_id)
        return self._create_stream(run_id, tenant_id, commands.resume_run)

    async def retry(
        self,
        run_id: str,
        *,
        metadata: Mapping[str, Any] | None = None,
        tenant_id: str | None = None,
    ) -> RunResult:
        """Fork a finished run into a new run that reuses its input and tool results.

        Args:
            run_id: The finished run.
            metadata: The new run's metadata. By default it is copied.
            tenant_id: The tenant that owns the run.

        Returns:
            The new run's result.

        Raises:
            RunNotFoundError: If the tenant has no such run.
            RunStateError: If the run has not finished.
        """
        stream = self.retry_stream(run_id, metadata=metadata, tenant_id=tenant_id)
        return await stream.drain()

    def retry_stream(
        self,
        run_id: str,
        *,
        metadata: Mapping[str, Any] | None = None,
        tenant_id: str | None = None,
    ) -> RunStream:
        """The streaming form of `retry`, with the same arguments and errors.

        Args:
            run_id: The id of the run.
            metadata: The new run's metadata.
            tenant_id: The tenant that owns the run.

        Returns:
            A stream of the new run's events.
        """
        command = partial(commands.retry_run, original_run_id=run_id, metadata=metadata)
        return self._create_stream(None, tenant_id, command)

    async def submit_tool_results(
        self, run_id: str, results: Sequence[ToolResult], *, tenant_id: str | None = None
    ) -> RunResult:
        """Answer a run's pending client tool calls, and continue it.

        Args:
            run_id: A run whose status is `waiting_client_tool`.
            results: Exactly one result for each pending call.
            tenant_id: The tenant that owns the run.

        Returns:
            The result at the next pause or end.

        Raises:
            RunStateError: If the run has another status.
            InvalidToolResultError: If `results` does not match the pending calls.
            InvalidMediaError: If an attachment is unusable. The run stays paused.
        """
        stream = self.submit_tool_results_stream(run_id, results, tenant_id=tenant_id)
        return await stream.drain()

    def submit_tool_results_stream(
        self, run_id: str, results: Sequence[ToolResult], *, tenant_id: str | None = None
    ) -> RunStream:
        """The streaming form of `submit_tool_results`, with the same arguments and errors.

        Args:
            run_id: The id of the run.
            results: One result for each pending call.
            tenant_id: The tenant that owns the run.

        Returns:
            A stream of the run's new events.
        """
        command = partial(submissions.submit_tool_results, results=list(results))
        return self._create_stream(run_id, tenant_id, command)

    async def submit_input(
        self,
        run_id: str,
        user_input: UserInput,
        *,
        call_id: str | None = None,
        tenant_id: str | None = None,
    ) -> RunResult:
        """Answer a human tool's question, and continue the run.

        Args:
            run_id: A run whose status is `waiting_human_input`.
            user_input: The answer: text, an attachment, or a list of both.
            call_id: The pending call to answer. By default it is the first.
            tenant_id: The tenant that owns the run.

        Returns:
            The result at the next pause or end.

        Raises:
            RunStateError: If the run has another status.
            InvalidToolResultError: If `call_id` is not pending.
            InvalidMediaError: If an attachment is unusable. The run stays paused.
        """
        stream = self.submit_input_stream(run_id, user_input, call_id=call_id, tenant_id=tenant_id)
        return await stream.drain()

    def submit_input_stream(
        self,
        run_id: str,
        user_input: UserInput,
        *,
        call_id: str | None = None,
        tenant_id: str | None = None,
    ) -> RunStream:
        """The streaming form of `submit_input`, with the same arguments and errors.

        Args:
            run_id: The id of the run.
            user_input: The user's message.
            call_id: The pending call to answer.
            tenant_id: The tenant that owns the run.

        Returns:
            A stream of the run's new events.
        """
        contents = to_contents(user_input)
        command = partial(submissions.submit_human_input, contents=contents, call_id=call_id)
        return self._create_stream(run_id, tenant_id, command)

    async def submit_approval(
        self,
        run_id: str,
        approved: bool | Mapping[str, bool],
        *,
        reason: str | None = None,
        tenant_id: str | None = None,
    ) -> RunResult:
        """Approve or reject a run's pending calls, and continue it.

        Args:
            run_id: A run whose status is `waiting_approval`.
            approved: One decision for every pending call, or a decision for each call id.
            reason: An explanation, which the model receives for a rejected call.
            tenant_id: The tenant that owns the run.

        Returns:
            The result at the next pause or end.

        Raises:
            RunStateError: If the run has another status.
            InvalidToolResultError: If `approved` does not give a bool for each pending call.
        """
        stream = self.submit_approval_stream(run_id, approved, reason=reason, tenant_id=tenant_id)
        return await stream.drain()

    def submit_approval_stream(
        self,
        run_id: str,
        approved: bool | Mapping[str, bool],
        *,
        reason: str | None = None,
        tenant_id: str | None = None,
    ) -> RunStream:
        """The streaming form of `submit_approval`, with the same arguments and errors.

        Args:
            run_id: The id of the run.
            approved: The decision for all pending calls, or for each call id.
            reason: An explanation for the model.
            tenant_id: The tenant that owns the run.

        Returns:
            A stream of the run's new events.
        """
        command = partial(submissions.submit_approval, approved=approved, reason=reason)
        return self._create_stream(run_id, tenant_id, command)

    async def cancel(self, run_id: str, *, tenant_id: str | None = None) -> RunResult:
        """End a run, whichever process is executing it.

        Args:
            run_id: The run to cancel.
            tenant_id: The tenant that owns the run.

        Returns:
            The result, once the run has ended. A finished run is returned unchanged.

        Raises:
            RunNotFoundError: If the tenant has no such run.
        """
        for stream in list(self._active_streams):
            if (stream.run_id, stream.tenant_id) == (run_id, tenant_id):
                stream.interrupt("cancel")
        async with EventDispatcher(self._config.notifiers) as on_event:
            executor = RunExecutor(self._config, self._caches, run_id, tenant_id, on_event)
            await executor.cancel()
        return executor.get_result()

    def as_tool(self, name: str | None = None, description: str | None = None) -> Tool:
        """Wrap this agent as a sub-agent. Its runs are stored in the calling agent's store.

        Args:
            name: The tool's name. By default it is derived from the agent's name.
            description: The tool's description. By default it includes the prompt's first line.

        Returns:
            A tool for another agent's `tools`.
        """
        name = name or re.sub(r"[^A-Za-z0-9_-]+", "_", self.name)[:64]
        first_line = self._config.prompt.strip().partition("\n")[0][:300]
        description = description or f"Hand a task to the agent {self.name}. {first_line}".strip()
        return create_subagent_tool(self._config, self._caches, name, description)

    async def aclose(self) -> None:
        """Suspend executing runs, which stay resumable, and close connections.

        The agent can be used again afterwards. This includes the runs of its `with_options`
        copies. On a copy it does nothing, because other requests share the connections.
        """
        if self._is_copy:
            return
        await asyncio.sleep(0)  # Let a stream that was just abandoned process its cancellation.
        await asyncio.gather(*(stream.suspend() for stream in list(self._active_streams)))
        await self._config.close_connections()
        await self._caches.close_providers()
        await self.store.aclose()

    async def __aenter__(self) -> Self:
        await self.store.open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _create_stream(
        self, run_id: str | None, tenant_id: str | None, command: RunCommand
    ) -> RunStream:
        run_id = uuid.uuid4().hex if run_id is None else run_id
        return RunStream(
            self._config, self._caches, run_id, tenant_id, command, self._active_streams
        )


def _create_start_command(
    user_input: UserInput, options: RunOptions, *, queued: bool = False
) -> RunCommand:
    if unknown := options.keys() - RunOptions.__annotations__.keys():
        raise TypeError(
            f"Unknown option: {', '.join(sorted(unknown))}. "
            f"The options are {', '.join(RunOptions.__annotations__)}."
        )
    run_input = RunInput(
        to_contents(user_input),
        list(options.get("history") or ()),
        options.get("runs") or (),
        list(options.get("context") or ()),
        options.get("metadata"),
        options.get("conversation_id"),
        options.get("replaces_run_id"),
    )
    has_custom_id = options.get("run_id") is not None
    return partial(
        commands.start_run, run_input=run_input, has_custom_id=has_custom_id, queued=queued
    )
