"""Decides whether an attachment's content may reach a model, a tool or a peer."""

from collections.abc import Sequence

from foveate.attachments.constraints import is_type_allowed
from foveate.attachments.purge_tracker import PurgeTracker
from foveate.core.attachments import MediaRef
from foveate.core.entries import ScanResult
from foveate.core.notices import NoticeCode
from foveate.core.policy import MediaPolicy
from foveate.core.state import ConversationState
from foveate.guardrails.types import Guardrail, get_guardrail_id, get_guardrail_key


def find_blocking_results(
    state: ConversationState, ref: MediaRef, rescanning: Sequence[Guardrail] = ()
) -> list[ScanResult]:
    """Return the scan results that forbid sending any part of `ref`.

    A result stays in force after its guardrail is removed. It is superseded only when `rescanning`
    has another version of that guardrail, which the caller will apply before it sends the file.
    """
    if not (results := state.scan_results.get(ref.sha256)):
        return []
    keys = {get_guardrail_key(guardrail) for guardrail in rescanning}
    ids = set(map(get_guardrail_id, keys))
    return [
        result
        for result in results.values()
        if result.action in ("redact", "block")
        and (result.guardrail in keys or get_guardrail_id(result.guardrail) not in ids)
    ]


def is_blocked(
    state: ConversationState, ref: MediaRef, rescanning: Sequence[Guardrail] = ()
) -> bool:
    """Return whether a guardrail has removed `ref`. See `find_blocking_results`."""
    return bool(find_blocking_results(state, ref, rescanning))


class AccessControl:
    """Applies purges, allowed types and scan results. A sub-agent inherits its parent's results."""

    def __init__(
        self,
        state: ConversationState,
        purge_tracker: PurgeTracker,
        policy: MediaPolicy,
        guardrails: Sequence[Guardrail],
        parent: "AccessControl | None" = None,
    ) -> None:
        self._state, self._purge_tracker = state, purge_tracker
        self._policy, self._guardrails, self._parent = policy, guardrails, parent

    def get_denial_reason(self, ref: MediaRef) -> NoticeCode | None:
        """Return `PURGED`, `MISSING`, `GUARDRAIL` or `POLICY`, or None if `ref` may be used."""
        if reason := self._purge_tracker.unavailable.get(ref.sha256):
            return reason
        inherited = self._parent and self._parent.get_denial_reason(ref) is NoticeCode.GUARDRAIL
        if inherited or is_blocked(self._state, ref, self._guardrails):
            return NoticeCode.GUARDRAIL
        return None if is_type_allowed(self._policy, ref.media_type) else NoticeCode.POLICY

    def find_run_blocking_result(self, ref: MediaRef) -> ScanResult | None:
        """Return an earlier result that ends any run in which `ref` is attached again."""
        results = find_blocking_results(self._state, ref, self._guardrails)
        return next((result for result in results if result.action == "block"), None)
