"""The limits on a run's tokens and cost."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Budget:
    """A limit on the tokens or cost of a run, including its sub-agents.

    The budget is checked between requests, so the request that exceeds it is still billed.

    Attributes:
        max_tokens: The limit on input and output tokens combined.
        max_cost_usd: The limit on cost, in US dollars.
        warn_at: The fractions of the budget at which the run records a notice.
        on_exceed: "cancel" ends the run with status `budget_exceeded`, after which `Agent.retry`
            can continue it. "warn" only records a notice.

    Raises:
        ValueError: No limit is set, a limit is not positive, or `on_exceed` is invalid.
    """

    max_tokens: int | None = None
    max_cost_usd: float | None = None
    warn_at: tuple[float, ...] = (0.5, 0.75, 0.9)
    on_exceed: Literal["cancel", "warn"] = "cancel"

    def __post_init__(self) -> None:
        limits = [limit for limit in (self.max_tokens, self.max_cost_usd) if limit is not None]
        if not limits or min(limits) <= 0:
            raise ValueError(
                "Budget requires max_tokens or max_cost_usd, and each must be greater than 0, got "
                f"max_tokens={self.max_tokens} and max_cost_usd={self.max_cost_usd}."
            )
        if self.on_exceed not in ("cancel", "warn"):
            raise ValueError(
                f"on_exceed must be 'cancel' or 'warn', got {self.on_exceed!r}. "
                "To continue a run that exceeded its budget, use Agent.retry."
            )

    def get_used_fraction(self, tokens: int, cost_usd: float) -> float:
        """Return the fraction of the budget that `tokens` and `cost_usd` use, where 1 is all.

        Args:
            tokens: The tokens used so far.
            cost_usd: The cost so far.
        """
        return max(
            tokens / self.max_tokens if self.max_tokens else 0,
            cost_usd / self.max_cost_usd if self.max_cost_usd else 0,
        )
