"""Records a run's usage, and enforces its budget and those of its ancestors."""

import asyncio
import time
from collections.abc import Iterator

from msgspec.structs import replace

from foveate.core.entries import RequestSummary, UsageRecorded
from foveate.core.entry_buffer import EntryBuffer
from foveate.core.errors import UnpricedModelError
from foveate.core.messages import RunStatus
from foveate.core.notices import NoticeCode
from foveate.core.profile import Profile
from foveate.core.request import Reply
from foveate.core.state import ConversationState
from foveate.core.usage import Usage, UsageRecord
from foveate.observe.budget import Budget
from foveate.observe.cost import PriceTable, calculate_cost
from foveate.run.batch_budget import BatchBudget
from foveate.run.control import RunHalted
from foveate.run.journal_writer import JournalWriter

# This vendor reports each request's cost, so its models need no price.
_SELF_PRICING_VENDOR = "openrouter"


class BudgetTracker:
    def __init__(
        self,
        *,
        run_id: str,
        budget: Budget | None,
        batch_budget: BatchBudget | None,
        prices: PriceTable | None,
        state: ConversationState,
        entries: EntryBuffer,
        writer: JournalWriter,
        parent: "BudgetTracker | None",
    ) -> None:
        self._run_id, self._budget, self._prices, self._parent = run_id, budget, prices, parent
        self._state, self._entries, self._writer = state, entries, writer
        self._counted_records, self._total_tokens, self._total_cost_usd = 0, 0, 0.0
        budgets = [t._budget for t in (self, *self._iter_ancestors()) if t._budget]
        self._batch_budget: BatchBudget | None = parent._batch_budget if parent else batch_budget
        self._root_run_id: str = parent._root_run_id if parent else run_id
        budgets += [self._batch_budget.limits] if self._batch_budget else []
        self._has_budget = bool(budgets)
        self.limits_cost = any(budget.max_cost_usd for budget in budgets)

    def measure_reply(self, reply: Reply, profile: Profile) -> UsageRecord:
        return UsageRecord(profile.vendor, profile.model, time.time(), reply.usage, reply.cost_usd)

    def price_usage(self, record: UsageRecord) -> UsageRecord:
        """Apply the price table to `record`, and add the result to every ancestor run."""
        record = self._apply_price_table(record)
        if self._batch_budget:
            self._batch_budget.add_usage(self._root_run_id, record)
        for ancestor in self._iter_ancestors():
            ancestor._entries.add(UsageRecorded(record, f"run {self._run_id}"))
        return record

    def record_usage(self, record: UsageRecord, purpose: str) -> None:
        """Record the usage of a request whose reply does not become part of the conversation."""
        self._entries.add(UsageRecorded(self.price_usage(record), purpose))

    async def require_price(self, profile: Profile) -> None:
        """Raise if a cost limit could not count this model's requests."""
        if profile.vendor == _SELF_PRICING_VENDOR:
            return
        if await self._estimate_cost(profile, Usage(1000, 1000)) is None:
            raise UnpricedModelError(
                f"max_cost_usd cannot be enforced, because {profile.vendor}:{profile.model} has no "
                "known price. Pass prices=PriceTable({...}), or limit max_tokens instead.",
                model=profile.model,
            )

    async def enforce_budgets(self) -> None:
        """Raise `RunHalted` if this run or an ancestor has exhausted its budget."""
        await self._enforce_own_budget()
        for ancestor in self._iter_ancestors():
            if ancestor._writer.has_uncommitted_entries:
                await ancestor._writer.commit()
            await ancestor._enforce_own_budget()

    async def check_request(self, summary: RequestSummary, profile: Profile) -> None:
        """Raise `RunHalted` if the estimated input of a step would exceed a budget."""
        cached_tokens, previous = 0, self._state.last_reply
        if previous and previous.request.profile == summary.profile:
            usage = previous.usage_record.usage or Usage()
            if usage.cache_read_input_tokens or usage.cache_creation_input_tokens:
                cached_tokens = min(previous.request.estimated_tokens, summary.estimated_tokens)
        await self.check_input_tokens(profile, summary.estimated_tokens, cached_tokens)

    async def check_input_tokens(
        self, profile: Profile, input_tokens: int, cached_tokens: int = 0
    ) -> None:
        if not self._has_budget:
            return
        usage = Usage(input_tokens - cached_tokens, cache_read_input_tokens=cached_tokens)
        cost_usd = (await self._estimate_cost(profile, usage) if self.limits_cost else None) or 0.0
        for tracker in (self, *self._iter_ancestors()):
            if (budget := tracker._budget) and budget.on_exceed == "cancel":
                await tracker._count_new_records(budget)
                total_tokens = tracker._total_tokens + input_tokens
                if budget.get_used_fraction(total_tokens, tracker._total_cost_usd + cost_usd) > 1:
                    cost = f" (${cost_usd:,.4f})" if cost_usd else ""
                    raise RunHalted(
                        RunStatus.BUDGET_EXCEEDED,
                        f"The next request's input, about {input_tokens:,} tokens{cost}, would "
                        "exceed the budget, so it was not sent.",
                    )
        if self._batch_budget:
            await self._batch_budget.reserve_request(
                self._root_run_id, input_tokens, cost_usd, self._entries
            )

    def _apply_price_table(self, record: UsageRecord) -> UsageRecord:
        if record.cost_usd is None and self._prices and record.usage:
            return replace(record, cost_usd=self._prices.calculate_cost(record.model, record.usage))
        return record

    async def _estimate_cost(self, profile: Profile, usage: Usage) -> float | None:
        record = UsageRecord(profile.vendor, profile.model, time.time(), usage)
        return await asyncio.to_thread(calculate_cost, self._apply_price_table(record))

    def _iter_ancestors(self) -> Iterator["BudgetTracker"]:
        ancestor = self._parent
        while ancestor:
            yield ancestor
            ancestor = ancestor._parent

    async def _enforce_own_budget(self) -> None:
        if (budget := self._budget) is None:
            return
        await self._count_new_records(budget)
        fraction_used = budget.get_used_fraction(self._total_tokens, self._total_cost_usd)
        for threshold in budget.warn_at:
            if fraction_used >= threshold:
                message = f"{threshold:.0%} of the budget is spent."
                self._entries.add_notice(NoticeCode.BUDGET, message)
        if fraction_used >= 1:
            if budget.on_exceed == "cancel":
                raise RunHalted(RunStatus.BUDGET_EXCEEDED, "The budget is spent.")
            message = "The budget is spent. The run continues because on_exceed is 'warn'."
            self._entries.add_notice(NoticeCode.BUDGET, message)

    async def _count_new_records(self, budget: Budget) -> None:
        records = self._state.run.usage_records
        new_records, self._counted_records = records[self._counted_records :], len(records)
        for record in new_records:
            self._total_tokens += record.usage.total_tokens if record.usage else 0
            cost = await asyncio.to_thread(calculate_cost, record) if budget.max_cost_usd else 0.0
            self._total_cost_usd += cost or 0
            if cost is None or record.usage is None:
                message = (
                    f"The usage or price of {record.model} is unknown, so the budget omits it."
                )
                self._entries.add_notice(NoticeCode.BUDGET_UNPRICED, message, warn=True)
