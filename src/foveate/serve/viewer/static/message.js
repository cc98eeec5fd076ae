// Renders one message of a request, or a reply.

import { renderAttachment } from "./attachment.js";
import { renderComputerAction } from "./computer.js";
import { h, joinFields, renderChip, renderText } from "./dom.js";
import { renderSentText } from "./text.js";

/** Renders the call, result or source of a tool that the vendor executed. */
function renderServerPart({ type, name, params = {}, text, success = true, url, title, cited_text: quote }) {
  if (type === "source_citation") {
    const label = h("bdi", {}, title ?? url);
    return h("p.note.source", {}, "Source: ",
      /^https?:\/\//i.test(url) ? [h("a", { href: url, target: "_blank", rel: "noreferrer" }, label), " ", title && h("code", {}, url)] : label,
      quote && h("q", { dir: "auto" }, quote));
  }
  return h("div.server", {},
    h("h4", {}, `${name}: ${type === "server_call" ? "called" : "returned"} at the vendor`, !success && renderChip("failed")),
    type === "server_call" ? renderText("code.call", JSON.stringify(params)) : text && renderText("pre", text));
}

/** With `originalOnly`, attachments are displayed without what a model received for them. */
export function renderMessage({ role, name, failed, hook, parts }, context, { originalOnly = false } = {}) {
  const renderPart = (part) => {
    if (part.ref) return renderAttachment(part, context, originalOnly);
    if (part.call) return [renderSentText("code.call", part.call), part.computer && renderComputerAction(part.computer, context)];
    if (part.text) return renderSentText("p.text", part.text);
    if (part.server) return renderServerPart(part.server);
    return part.reasoning && h("details", {}, h("summary", {}, "Reasoning"), renderText("p.text", part.reasoning));
  };
  return h("article", { "data-role": role, class: name === "summary" && role === "user" && "summary" },
    h("h3", {}, joinFields(role === "assistant" ? "model" : role, name), failed && renderChip("failed"),
      hook && h("span.chip", {}, `${hook} by before_model`)),
    parts.map(renderPart));
}
