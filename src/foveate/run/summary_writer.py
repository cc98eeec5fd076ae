"""Has a model write one complete summary of a list of formatted messages."""

from dataclasses import dataclass

from foveate.core.entries import ProfileOverridden
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.errors import ProviderError
from foveate.core.messages import DECLINED_STOP_REASONS
from foveate.core.renditions import estimate_text_tokens
from foveate.core.request import Reply, Request, Turn, request_reply
from foveate.core.sanitize import replace_surrogates, wrap_in_frame
from foveate.request.history import truncate_middle
from foveate.run.budget import BudgetTracker
from foveate.run.model_router import ModelRouter

# Fractions of the summary model's context window, for one request's input and output.
_BATCH_FRACTION, _OUTPUT_FRACTION = 0.6, 0.25
_MAX_SUMMARY_TOKENS = 4000
# Even at its lowest effort, a model may reason before it writes.
_REASONING_ALLOWANCE_TOKENS = 4000
_MAX_WINDOW_CORRECTIONS = 4


@dataclass(slots=True, kw_only=True, repr=False, eq=False)
class SummaryWriter:
    prompt: str
    router: ModelRouter
    """The summary model's own router, so that its errors never correct another model's limits."""
    entries: EntryBuffer
    budget: BudgetTracker

    async def write_summary(
        self, previous_summary: str, lines: list[str], capacity: int, target_tokens: int
    ) -> str | None:
        """Return `previous_summary` extended with `lines`, or None if the model does not finish.

        Args:
            previous_summary: The summary of the messages before `lines`.
            lines: One formatted message each.
            capacity: The limit on the tokens of one request, unless the window is smaller.
            target_tokens: The intended length of the summary.
        """
        summary: str | None = previous_summary
        start = correction_count = 0
        self.router.start_request()
        while summary is not None and start < len(lines):
            await self.router.select_model()
            self.router.model.refresh_overrides()
            window = min(capacity, self.router.model.profile.context_window or capacity)
            batch = _take_batch(lines[start:], int(4 * window * _BATCH_FRACTION))
            target = max(16, min(target_tokens, _MAX_SUMMARY_TOKENS, window // 8))
            try:
                summary = await self._extend_summary(summary, "\n".join(batch), target)
                start += len(batch)
            except ProviderError as error:
                if error.refusal and error.refusal.kind == "moderated":
                    return None
                if error.category and self.router.fail_over(error):
                    continue
                correction_count += 1
                if correction_count > _MAX_WINDOW_CORRECTIONS or not self._shrink_window(
                    error, window
                ):
                    raise
        return summary

    def _shrink_window(self, error: ProviderError, window: int) -> bool:
        refusal = error.refusal
        if refusal is None or refusal.kind not in ("context_window", "request_bytes"):
            return False
        stated = (
            int(0.9 * refusal.limit) if refusal.kind == "context_window" and refusal.limit else 0
        )
        corrected = stated if 0 < stated < window else window // 2
        self.entries.add(
            ProfileOverridden(self.router.model.profile_key, "context_window", corrected)
        )
        return True

    async def _extend_summary(self, summary: str, batch: str, target_tokens: int) -> str | None:
        previous = wrap_in_frame("summary", summary) + "\n" if summary else ""
        text = f"{previous}{wrap_in_frame('context', batch)}\n{self.prompt}"
        # A summary that is cut off or far too long gets a second attempt at half the length.
        for word_count in (target_tokens // 2, target_tokens // 4):
            reply = await self._send_request(
                f"{text} Use at most {word_count} words.", target_tokens
            )
            if reply.stop_reason in DECLINED_STOP_REASONS:
                return None
            written = replace_surrogates(reply.text.strip())
            is_complete = written and reply.stop_reason in ("end_turn", "stop_sequence")
            if is_complete and estimate_text_tokens(len(written.encode())) <= 2 * target_tokens:
                return written
        return None

    async def _send_request(self, text: str, target_tokens: int) -> Reply:
        profile = self.router.model.profile
        max_tokens = 2 * target_tokens + _REASONING_ALLOWANCE_TOKENS
        if profile.context_window:
            max_tokens = min(max_tokens, int(profile.context_window * _OUTPUT_FRACTION))
        await self.budget.check_input_tokens(profile, estimate_text_tokens(len(text.encode())))
        request = Request([Turn("user", (text,))], max_tokens=max_tokens, minimal_reasoning=True)
        reply = await request_reply(self.router.provider, request)
        self.router.report_fallback()
        self.budget.record_usage(self.budget.measure_reply(reply, profile), "summary")
        return reply


def _take_batch(lines: list[str], max_bytes: int) -> list[str]:
    """Return the leading lines that fit in `max_bytes`, and always at least one."""
    batch: list[str] = []
    size = 0
    for line in lines:
        line = truncate_middle(line, max_bytes)
        size += len(line.encode())
        if size > max_bytes and batch:
            break
        batch.append(line)
    return batch
