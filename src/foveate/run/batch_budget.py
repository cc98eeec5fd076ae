"""The budget that the concurrent runs of one batch share."""

import asyncio

from foveate.core.entry_buffer import EntryBuffer
from foveate.core.messages import RunStatus
from foveate.core.notices import NoticeCode
from foveate.core.usage import UsageRecord
from foveate.observe.budget import Budget
from foveate.observe.cost import calculate_cost
from foveate.run.control import RunHalted


class BatchBudget:
    """Counts the usage of every run, and the estimated input of the requests in progress."""

    EXHAUSTED_MESSAGE = "The batch's budget is spent. Repeat the batch with a larger budget."

    def __init__(self, limits: Budget) -> None:
        self.limits = limits
        self._total_tokens, self._total_cost_usd = 0, 0.0
        self._unpriced_records: list[UsageRecord] = []
        self._reservations: dict[str, tuple[int, float]] = {}
        self._reported_thresholds: set[float] = set()
        self._has_halted_run = False
        self._pricing_lock = asyncio.Lock()

    def add_usage(self, run_id: str, record: UsageRecord) -> None:
        self.release_reservation(run_id)
        self._total_tokens += record.usage.total_tokens if record.usage else 0
        if self.limits.max_cost_usd:
            self._unpriced_records.append(record)

    def release_reservation(self, run_id: str) -> None:
        self._reservations.pop(run_id, None)

    async def get_used_fraction(self) -> float:
        async with self._pricing_lock:
            while self._unpriced_records:
                cost_usd = await asyncio.to_thread(calculate_cost, self._unpriced_records[0])
                self._total_cost_usd += cost_usd or 0
                del self._unpriced_records[0]
        return self.limits.get_used_fraction(self._total_tokens, self._total_cost_usd)

    async def is_exhausted(self) -> bool:
        """Return whether the batch must start no further run."""
        if self.limits.on_exceed == "warn":
            return False
        return self._has_halted_run or await self.get_used_fraction() >= 1

    async def reserve_request(
        self, run_id: str, input_tokens: int, cost_usd: float, entries: EntryBuffer
    ) -> None:
        """Count a request's estimated input until its usage is known, or raise `RunHalted`."""
        used_fraction = await self.get_used_fraction()
        for threshold in sorted({*self.limits.warn_at, 1} - self._reported_thresholds):
            if used_fraction >= threshold:
                self._reported_thresholds.add(threshold)
                message = f"{threshold:.0%} of the batch's budget is spent."
                entries.add_notice(NoticeCode.BUDGET, message)
        self._reservations[run_id] = input_tokens, cost_usd
        projected_fraction = self.limits.get_used_fraction(
            self._total_tokens + sum(tokens for tokens, _ in self._reservations.values()),
            self._total_cost_usd + sum(cost for _, cost in self._reservations.values()),
        )
        if projected_fraction > 1 and self.limits.on_exceed == "cancel":
            self.release_reservation(run_id)
            # An item that exceeds the whole budget by itself does not stop the others.
            self._has_halted_run |= self.limits.get_used_fraction(input_tokens, cost_usd) <= 1
            raise RunHalted(RunStatus.BUDGET_EXCEEDED, self.EXHAUSTED_MESSAGE, resumable=True)
