// Renders one step: its request as it was sent, its failures and its reply.

import { renderCitation } from "./attachment.js";
import { formatCount, formatNumber, h, joinFields, renderChip, renderText, setChildren } from "./dom.js";
import { renderMessage } from "./message.js";
import { hasChangedText, renderSentText } from "./text.js";

const PAGE_SIZE = 8;
/** The title and the explanation of a step that has no reply. */
export const OUTCOMES = {
  failed: ["Request failed", "No request of this step got a usable reply."],
  not_sent: ["Not sent", "The run ended before these messages were sent."],
  waiting: ["Waiting", "The run is paused. These messages have not been sent."],
  running: ["In progress", "The request is displayed when its reply or its error is recorded."],
  unknown: ["No request recorded", "The journal does not record whether these messages were sent."],
};

/** Renders the messages that are not new in `request`, in pages, starting with the most recent. */
function renderEarlierMessages(request, context) {
  const allMessages = request.messages.filter((message) => !message.new);
  const filterByPart = (predicate) => allMessages.filter((message) => message.parts.some(predicate));
  const groups = [
    ["All", allMessages],
    ["Attachments sent", filterByPart((part) => part.renditions?.length)],
    ["Placeholders", filterByPart((part) => part.reason)],
    ["Changed in this request", filterByPart((part) => part.changed)],
    ["Masked, edited or truncated", filterByPart(hasChangedText)],
    ["Replaced by the summary", request.summarised, true],
    ["Replaced by before_model", request.replaced_by_hook, true],
  ].filter(([, messages]) => messages.length || messages === allMessages);
  if (!groups.some(([, messages]) => messages.length)) return null;
  const body = h("div");
  const rangeLabel = h("span.muted", { "aria-live": "polite" });
  const earlierButton = h("button", { onclick: () => showPage(offsetFromEnd + PAGE_SIZE) }, "Earlier");
  const laterButton = h("button", { onclick: () => showPage(offsetFromEnd - PAGE_SIZE) }, "Later");
  const filter = h("select", { "aria-label": "Filter messages", onchange: () => showPage(0) },
    groups.map(([name, messages]) => h("option", {}, `${name} (${formatNumber(messages.length)})`)));
  const title = h("h2");
  let offsetFromEnd;
  function showPage(offset) {
    offsetFromEnd = offset;
    const [, messages, originalOnly] = groups[filter.selectedIndex];
    const end = messages.length - offset;
    const start = Math.max(0, end - PAGE_SIZE);
    setChildren(title, originalOnly ? "Stored messages that were not sent" : "Earlier messages in this request");
    setChildren(rangeLabel, end > 0 && `${start + 1} to ${end}`);
    [earlierButton.disabled, laterButton.disabled] = [start === 0, offset === 0];
    setChildren(body, messages.slice(start, end).map((message) => renderMessage(message, context, { originalOnly })));
  }
  showPage(0);
  return h("section.earlier", {}, h("div.bar", {}, title, filter, earlierButton, rangeLabel, laterButton), body);
}

function renderHeader({ prompt, declarations, is_header_new: isNew }) {
  const { tools = [], output_schema: schema } = declarations ?? {};
  if (!prompt && !tools.length && !schema) return null;
  const renderJson = (summary, value) =>
    h("details", {}, h("summary", {}, summary), renderText("pre", JSON.stringify(value, null, 2)));
  return h("details.header", { open: isNew && Boolean(prompt) },
    h("summary", {}, joinFields(prompt && "System prompt", tools.length && formatCount(tools.length, "tool"),
      schema && "output schema", !isNew && "as in the previous request")),
    h("article", {}, prompt && renderSentText("p.text.prompt", prompt),
      tools.map((tool) => renderJson(tool.name, tool)), schema && renderJson("Output schema", schema)));
}

/** Returns why the rebuilt request may differ from the one that was sent, unless it has its digest. */
function explainMismatch({ is_exact: isExact, is_recorded: isRecorded, deleted_runs: deletedRuns, unavailable }) {
  if (isExact) return null;
  const cause = deletedRuns.length ? `of the deletion of ${formatCount(deletedRuns.length, "earlier run")}`
    : !isRecorded ? "the journal lacks its prompt, tools, masks or hook edits"
      : Object.keys(unavailable).length ? "a file was deleted" : "the stored data has changed since";
  const caveat = isRecorded ? "" : " Some text may be displayed as it is stored, not as it was sent.";
  return `This does not match the request that was sent, because ${cause}.${caveat}`;
}

function renderSummary({ size, messages, is_exact: isExact }) {
  const placeholderCount = messages.flatMap((message) => message.parts).filter((part) => part.reason).length;
  return h("span.muted", {}, joinFields(size.model, `${formatCount(size.attachments ?? 0, "attachment")} sent`,
    placeholderCount && formatCount(placeholderCount, "placeholder"), isExact && "matches the recorded digest"));
}

/**
 * Renders the response of `api/request`. `context` is `{ tenant, unavailable, webImageTypes, pages }`.
 * `reuse(data, render)` returns the previous nodes for equal `data`, so an update retains their state.
 */
export function renderRequest(request, { step, links, selectAttempt, reuse }, context) {
  const { attempts, messages, reply } = request;
  const renderMessages = (list, options) =>
    list.map((message) => reuse(message, () => renderMessage(message, context, options)));
  const events = [
    request.failures.map(({ kind, text }) => h("div.note.failure", {}, renderChip(kind), " ", renderText("span", text))),
    request.notes.map((note) => h("p.note", {}, note)),
  ];
  if (!messages) {
    const [title, explanation] = OUTCOMES[request.outcome];
    return h("section.unsent", {}, h("div.bar", {}, h("h2", {}, title), h("span.muted", {}, explanation)),
      events, renderMessages(request.unsent, { originalOnly: true }));
  }
  const replacedCount = messages.flatMap((message) => (message.new ? [] : message.parts))
    .filter((part) => part.changed && part.reason).length;
  const mismatch = explainMismatch(request);
  return [
    h("section.new", {},
      h("div.bar", {}, h("h2", {}, `New in request ${step}`), renderSummary(request)),
      attempts.length > 1 && h("div.bar.attempts", {}, attempts.map(({ is_failed: isFailed }, index) =>
        h("button", { "aria-pressed": `${index + 1 === request.attempt}`, onclick: () => selectAttempt(index + 1) },
          `Attempt ${index + 1}`, isFailed && " (failed)"))),
      mismatch && h("p.note.mismatch", {}, mismatch),
      events,
      replacedCount > 0
        && h("p.note", {}, `Placeholders replaced ${formatCount(replacedCount, "earlier attachment")} in this request.`),
      request.replaced_by_hook.length > 0
        && h("p.note", {}, `before_model changed or removed ${formatCount(request.replaced_by_hook.length, "message")}.`),
      request.is_reordered && h("p.note", {}, "before_model reordered the messages."),
      reuse([request.prompt, request.declarations], () => renderHeader(request)),
      renderMessages(messages.filter((message) => message.new))),
    h("section.reply", {},
      reply ? [renderMessages([reply], { originalOnly: true }), links, request.citations.map((citation) => renderCitation(citation, context))]
        : h("p.empty-state", {}, `This request got no usable reply. ${request.error}`)),
    reuse([messages, request.summarised], () => renderEarlierMessages(request, context)),
  ];
}
