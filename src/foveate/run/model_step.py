"""One step with the model: build a request, stream the reply, recover from rejections, record."""

from dataclasses import dataclass

from foveate.concurrency.pacing import yield_to_other_runs
from foveate.core.entries import UsageRecorded
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.errors import (
    MediaLimitError,
    ProviderError,
    Refusal,
    UnsupportedModalityError,
)
from foveate.core.messages import Message, RunStatus
from foveate.core.state import ConversationState
from foveate.run.budget import BudgetTracker
from foveate.run.control import RunHalted
from foveate.run.journal_writer import JournalWriter
from foveate.run.model_router import ModelRouter
from foveate.run.rejection_isolation import is_empty_refusal
from foveate.run.rejection_recovery import RejectionRecovery
from foveate.run.reply_recording import ReplyRecorder
from foveate.run.reply_streaming import ReplyStreamer, RequestPurgedError
from foveate.run.request_log import record_failure
from foveate.run.request_preparation import PreparedRequest, RequestPreparer
from foveate.run.usage_verification import UsageVerifier

_MAX_ATTEMPTS = 12


@dataclass(slots=True, kw_only=True, repr=False, eq=False)
class ModelStep:
    max_iterations: int
    commit_reply: bool
    """Whether user code runs before the next commit, so that the reply must be durable first."""
    state: ConversationState
    entries: EntryBuffer
    writer: JournalWriter
    budget: BudgetTracker
    router: ModelRouter
    preparer: RequestPreparer
    streamer: ReplyStreamer
    verifier: UsageVerifier
    recovery: RejectionRecovery
    recorder: ReplyRecorder

    async def execute(self) -> Message:
        """Return the recorded reply, from the first model of a fallback chain that is available."""
        if self.state.run.step_count >= self.max_iterations:
            reason = f"No answer after max_iterations={self.max_iterations} steps."
            raise RunHalted(RunStatus.MAX_ITERATIONS, reason)
        self.router.start_request()
        outage: ProviderError | None = None
        while True:
            try:
                message = await self._request_until_accepted()
            except ProviderError as error:
                if not error.category or not self.router.fail_over(outage := error):
                    raise
            except (UnsupportedModalityError, MediaLimitError):
                if self.router.fail_over():
                    continue
                if outage is None:
                    raise
                # Another model accepted this input, so its outage is the error to report.
                raise outage from None
            else:
                if self.commit_reply:
                    await self.writer.commit_or_halt()
                return message

    async def _request_until_accepted(self) -> Message:
        """Correct the request after each rejection. A rejected body is never sent again."""
        errors_by_body: dict[str, ProviderError] = {}
        last_error = ProviderError(f"No request was accepted in {_MAX_ATTEMPTS} attempts.")
        for _ in range(_MAX_ATTEMPTS):
            await yield_to_other_runs()
            await self.budget.enforce_budgets()
            prepared = await self.preparer.prepare_request(is_retry=bool(errors_by_body))
            if prepared.body_id in errors_by_body:
                raise errors_by_body[prepared.body_id]
            await self.budget.check_request(prepared.summary, self.router.model.profile)
            try:
                result = await self._attempt_request(prepared)
            except RequestPurgedError:
                continue
            if isinstance(result, Message):
                return result
            errors_by_body[prepared.body_id] = last_error = result
        raise last_error

    async def _attempt_request(self, prepared: PreparedRequest) -> Message | ProviderError:
        """Return the recorded reply, or an error for which the request has been corrected."""
        usage_record = None
        try:
            reply, usage_record = await self.streamer.stream_reply(prepared)
            self.verifier.verify_usage(reply.usage)
        except RequestPurgedError:  # It is raised between two attempts.
            raise
        except BaseException as error:
            record_failure(self.entries, prepared, error)
            if usage_record:
                self.entries.add(UsageRecorded(usage_record, "unseen"))
            if isinstance(error, ProviderError) and await self.recovery.correct_request(error):
                return error
            raise
        if is_empty_refusal(reply):
            # Some vendors reject content with HTTP 200, and would on every later turn too.
            declined = ProviderError("The model declined to answer.", refusal=Refusal("moderated"))
            buffered = self.entries.entries
            start = len(buffered)
            if await self.recovery.correct_request(declined):
                end = len(buffered)
                record_failure(self.entries, prepared, declined)
                # In the journal, a request precedes the corrections that it caused.
                buffered[start:] = buffered[end:] + buffered[start:end]
                self.entries.add(UsageRecorded(usage_record, "refused"))
                return declined
        self.router.report_fallback()
        return await self.recorder.record_reply(reply, usage_record, prepared)
