// Formats the texts that foveate itself writes: search results, query results and member lists.

import { h, renderChip } from "./dom.js";

/** Calls `renderMatch` for each line of `text` that matches `pattern`. Other lines are unformatted. */
const renderLines = (text, pattern, renderMatch) => h("div.rows", {}, text.split("\n").map((line) => {
  const match = line.match(pattern);
  return h("div", {}, match ? renderMatch(match.slice(1)) : line);
}));

const renderSearchResults = (text, renderPageLink) =>
  renderLines(text, /^(\d+)\. \w+, (?:page (\d+)|transcript)(?:, in "([^"]*)")?([^:]*): (.*)$/s,
    ([rank, page, member, flags, snippet]) => [
      h("p.bar", {}, h("span.muted", {}, `${rank}.`), page ? renderPageLink(page, `Page ${page}`) : "Transcript",
        member && h("bdi", {}, member), flags.split(", ").filter(Boolean).map((flag) => h("small", {}, flag))),
      h("p", { dir: "auto" }, snippet),
    ]);

const renderMemberList = (text) =>
  renderLines(text, /^Member (\d+), "([^"]*)": (not included\. )?(.*)$/s, ([number, name, isSkipped, detail]) =>
    h("p.bar", {}, h("span.muted", {}, `${number}.`), h("bdi", {}, name),
      isSkipped && renderChip("not_included"), h("small", {}, detail)));

function renderQueryResult(text) {
  const lines = text.split("\n");
  const rowCount = [...lines, ""].findIndex((line) => !line.startsWith("| "));
  const [header, , ...rows] = lines.slice(0, rowCount).map((line) =>
    line.slice(2, -2).split(" | ").map((cell) => cell.replaceAll("\\|", "|").replaceAll("<br>", "\n")));
  const renderRow = (tag, cells) => h("tr", {}, cells.map((cell) => h(tag, { dir: "auto" }, cell)));
  const remainder = lines.slice(rowCount).join("\n").trim();
  return [
    header && h("div.rows", { tabindex: 0 }, h("table", {}, renderRow("th", header), rows.map((row) => renderRow("td", row)))),
    remainder && h("p.note.text", {}, remainder),
  ];
}

/** The function `(text, renderPageLink)` for each value of a rendition's `content`. */
export const CONTENT_RENDERERS = {
  search_results: renderSearchResults,
  query_result: renderQueryResult,
  member_list: renderMemberList,
};
