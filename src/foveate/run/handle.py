"""The handle that a loop receives. Guardrails, limits and journalling cannot be bypassed by it."""

from foveate.core.entries import MessageAdded
from foveate.core.errors import RunStateError
from foveate.core.messages import Message, UserInput, generate_id, to_contents
from foveate.run.context import RunContext
from foveate.run.session import RunSession


class Run:
    """The argument of a custom `loop`.

    A pause or a limit unwinds the loop with an exception that `except Exception` does not catch.
    After a pause or a crash the loop is called again, so it must not rely on local variables.

    Attributes:
        id: The run's id.
        tenant_id: The tenant that owns the run.
    """

    def __init__(self, session: RunSession, context: RunContext) -> None:
        self.id, self.tenant_id = session.run_id, session.tenant_id
        self._state, self._writer, self._ingestor = session.state, session.writer, context.ingestor
        self._model_step, self._tool_executor = context.model_step, context.tool_executor

    @property
    def messages(self) -> list[Message]:
        """Every message of the conversation, including those of earlier runs."""
        return list(self._state.messages)

    @property
    def steps(self) -> int:
        """The number of model replies in this run."""
        return self._state.run.step_count

    @property
    def answered(self) -> bool:
        """Whether the last message is a complete reply without tool calls."""
        run = self._state.run
        if run.last_reply is None or run.messages[-1] is not run.last_reply.message:
            return False
        return not run.open_calls and run.last_reply.stop_reason != "pause_turn"

    async def ask_model(self) -> Message:
        """Send the conversation to the model, recovering from provider errors where possible.

        Returns:
            The recorded reply.

        Raises:
            RunStateError: If a tool call has no result yet.
            ProviderError: If the request failed and could not be corrected.
        """
        self._require_no_open_calls()
        return await self._model_step.execute()

    async def call_tools(self) -> None:
        """Execute every open tool call, or pause the run. Without open calls it does nothing."""
        await self._tool_executor.execute_open_calls()

    async def say(self, content: UserInput) -> None:
        """Add a user message to the conversation.

        Args:
            content: Text, an attachment, or a list of both.

        Raises:
            RunStateError: If a tool call has no result yet.
            InvalidMediaError: If an attachment is unusable.
        """
        self._require_no_open_calls()
        parts = await self._ingestor.ingest_or_raise(to_contents(content), "user")
        await self._writer.commit_or_halt(MessageAdded(Message("user", parts, generate_id())))

    def _require_no_open_calls(self) -> None:
        if self._state.run.open_calls:
            raise RunStateError("A tool call has no result yet. Call run.call_tools() first.")
