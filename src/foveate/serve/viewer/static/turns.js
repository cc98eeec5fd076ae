// The list of the turns of a run's conversation.

import { formatCost, formatCount, h, joinFields, renderStatus } from "./dom.js";

/** Renders the response of `api/turns`, unless the run `currentId` is the only turn. */
export function renderTurns({ conversation_id: conversationId, turns }, currentId, renderRunLink) {
  if (turns.length < 2) return null;
  const costs = turns.map((turn) => turn.cost);
  const total = formatCost(costs.reduce((sum, cost) => sum + cost, 0));
  const number = turns.findIndex((turn) => turn.run_id === currentId) + 1;
  return [
    h("summary", {},
      joinFields(conversationId === null ? "Chain of runs" : `Conversation ${conversationId}`, `turn ${number} of ${turns.length}`,
        costs.includes(null) ? `${formatCount(costs.filter((cost) => cost === null).length, "turn")} without a price`
          : `${total} for all turns, including replaced turns, sub-agents and summaries`)),
    h("ol", {}, turns.map((turn) => h("li", { "aria-current": turn.run_id === currentId && "page" }, h("div", {},
      renderRunLink(turn.input || turn.run_id, turn.run_id), h("bdi.muted", {}, turn.answer), renderStatus(turn),
      h("small", {}, joinFields(formatCount(turn.step_count, "step"), turn.cost !== null && formatCost(turn.cost))))))),
  ];
}
