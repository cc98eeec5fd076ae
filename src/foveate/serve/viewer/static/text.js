// Renders a text as the model received it, with each change marked and the original one click away.

import { h, renderChip, renderText, setChildren } from "./dom.js";

export const isChanged = (sent) => sent?.segments.some((segment) => "original" in segment);
export const hasChangedText = ({ text, call, sent_notes: notes = [], renditions = [] }) =>
  [text, call, ...notes, ...renditions.map(({ sent }) => sent)].some(isChanged);

/** `sent.segments` is a list of `{ text }`, or `{ text, original, reason }` for a change. */
export function renderSentText(selector, { segments }) {
  const reasons = new Set(segments.flatMap((segment) => segment.reason ?? []));
  const body = h(selector, { dir: "auto" });
  const renderSegments = (field) => setChildren(body, segments.map((segment) =>
    ("original" in segment ? renderText("mark", segment[field]) : renderText("span", segment.text))));
  renderSegments("text");
  if (!isChanged({ segments })) return body;
  function onclick({ target }) {
    const showsOriginal = body.classList.toggle("shows-original");
    renderSegments(showsOriginal ? "original" : "text");
    target.textContent = showsOriginal ? "Show as sent" : "Show original";
  }
  return h("div.changed", {},
    h("div.bar", {}, [...reasons].map(renderChip), h("button", { onclick }, "Show original")), body);
}
