// Renders an attachment, with its renditions beside its original.

import { signUrl } from "./auth.js";
import {
  fetchOrThrow, formatBytes, formatCount, h, joinFields, renderChip, renderText, setChildren, toQuery,
} from "./dom.js";
import { renderPlayer } from "./player.js";
import { CONTENT_RENDERERS } from "./results.js";
import { hasChangedText, isChanged, renderSentText } from "./text.js";

const UNAVAILABLE_MESSAGES = {
  purged: "Purged: the file has been deleted",
  missing: "Missing: the file is no longer in the blob store",
};
const RESULT_TITLES = { search_results: "Search results from", query_result: "Query result from" };

// Signing is asynchronous, so these return a promise, which `h` accepts as an attribute value.
const buildUrl = (endpoint, { run, tenant }, params) => signUrl(`api/${endpoint}?${toQuery({ run, tenant, ...params })}`);
export const buildPreviewUrl = (context, sha256, side, page, encoding) =>
  buildUrl("preview", context, { sha256, side, page, encoding });

const fetchText = async (url) => fetchOrThrow(await url).then((response) => response.text(), (error) => error.message);

/** Renders a collapsible element that calls `renderBody` when it is first opened. */
function renderLazyDetails(summary, open, renderBody) {
  const node = h("details", { open }, h("summary", {}, summary));
  node.ontoggle = async () => {
    node.ontoggle = null;
    node.append(await renderBody());
  };
  return node;
}

/** Renders an image that links to `href`, with the elements in `overlay` on top of it. */
function renderImage(src, href, alt, { width, height }, overlay) {
  const onerror = () => link.replaceWith(h("p.empty-state", {}, "The image could not be displayed"));
  const link = h("a.image", { href, target: "_blank" }, h("img", { loading: "lazy", src, alt, width, height, onerror }), overlay);
  link.style.setProperty("--aspect-ratio", width / height || 0.77);
  if (width) link.style.setProperty("--natural-width", `${Math.max(width, 64)}px`);
  return link;
}

const formatFileInfo = (file) => joinFields(
  file.media_type,
  file.width && file.kind !== "pdf" && `${file.width}×${file.height}`,
  file.pages && formatCount(file.pages, "page"),
  file.seconds && `${file.seconds.toFixed(1)} s`,
  formatBytes(file.size),
);

/** Renders an original or a binary rendition as text, a player or an image, according to `file.kind`. */
export function renderFile(context, file, { name, overlay, isExtracted, isRendition } = {}) {
  const { sha256, encoding } = file;
  if (context.unavailable[sha256]) return h("p.empty-state", {}, UNAVAILABLE_MESSAGES[context.unavailable[sha256]]);
  const url = buildUrl("file", context, { sha256, name });
  const getPreviewUrl = (side, page) => buildPreviewUrl(context, sha256, side, page);
  if (file.kind === "document") {
    return renderLazyDetails(isExtracted ? "Extracted text" : "Text", file.size < 1e6, async () =>
      renderText("pre", await fetchText(buildUrl("text", context, { sha256, encoding })) || "The file has no text."));
  }
  if (file.kind === "audio" || (file.kind === "video" && !overlay)) {
    const poster = file.kind === "video" && getPreviewUrl(1024);
    return renderPlayer(file, url, () => buildUrl("playback", context, { sha256 }), poster);
  }
  const isWebImage = context.webImageTypes.includes(file.media_type);
  const alt = isRendition ? "The image sent to the model" : "The original";
  if (isRendition && isWebImage) return renderImage(url, url, alt, file);
  const renderPage = (page) =>
    renderImage(getPreviewUrl(1024, page), isWebImage ? url : getPreviewUrl(4096, page), alt, file, overlay);
  if (!file.pages) return renderPage();
  // The page number outlives these nodes, so that a live update does not reset it.
  const pageKey = JSON.stringify([sha256, file.selection, isRendition]);
  const firstPage = context.pages.get(pageKey) ?? file.selection?.pages?.[0] ?? 1;
  const container = h("div", {}, renderPage(firstPage));
  function onchange({ target }) {
    if (!target.reportValidity()) return;
    context.pages.set(pageKey, target.value);
    setChildren(container, renderPage(target.value));
  }
  const input = h("input", { type: "number", required: "", min: 1, max: file.pages, value: firstPage, onchange });
  return [container, h("label", {}, "Page ", input)];
}

/** Returns the region that the `look` tool selected, or otherwise the region of each tile. */
function getRegions({ ref, renditions }) {
  if (ref.selection?.region) return [ref.selection.region];
  if (ref.kind !== "image" || ref.pages) return [];
  return renditions.flatMap(({ rendition: { box } }) => (box ? [box] : []))
    .map((box) => box.map((edge, index) => edge / (index % 2 ? ref.height : ref.width)))
    .filter(([left, top, right, bottom]) => (right - left) * (bottom - top) < 0.999);
}

/** Outlines `regions`. A region is [left, top, right, bottom] in fractions. */
const renderRegions = (regions) => regions.length > 0 && h("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" },
  regions.map(([x, y, right, bottom]) => h("rect", { x, y, width: right - x, height: bottom - y })));

const renderDownloadLink = (context, { sha256 }, name, content) =>
  h("a", { href: buildUrl("file", context, { sha256, name }), download: name }, content);

/** Renders a link to a page of `ref`. Audio and video have no page to show. */
function renderPageLink(context, { kind, sha256, name, encoding }, page, content) {
  const href = ["audio", "video"].includes(kind)
    ? buildUrl("file", context, { sha256, name }) : buildPreviewUrl(context, sha256, 2048, page, encoding);
  return h("a", { href, target: "_blank" }, content);
}

/** Returns the text of a text rendition as the model received it, without its frame. */
async function loadRenditionText(context, { rendition, sent }) {
  if (!sent) return fetchText(buildUrl("file", context, { sha256: rendition.sha256 }));
  return sent.segments.map(({ text }) => text).join("").replace(/^<attachment.*\n([^]*)\n<\/attachment.*$/, "$1");
}

function renderTextRendition(context, ref, entry, open) {
  const renderContent = CONTENT_RENDERERS[entry.content];
  const formatted = renderContent && h("div");
  if (formatted) {
    const renderLink = (page, content) => renderPageLink(context, ref, page, content);
    loadRenditionText(context, entry).then((text) => setChildren(formatted, renderContent(text, renderLink)));
  }
  const summary = entry.content === "member_name" ? "Name as sent" : formatted ? "Text as sent" : joinFields("Text", entry.rendition.label);
  return [formatted, renderLazyDetails(summary, open && (!entry.content || isChanged(entry.sent)), async () =>
    (entry.sent ? renderSentText("pre", entry.sent) : renderText("pre", await loadRenditionText(context, entry))))];
}

function renderRendition(context, ref, entry, open) {
  const { rendition, filename, sent } = entry;
  const isText = rendition.kind === "text";
  const isUnavailable = context.unavailable[ref.sha256];
  // The blob of a text lacks the changes that were made when it was sent, so it is not offered.
  const isDownloadable = !isUnavailable && !(isText && isChanged(sent));
  const fileInfo = formatFileInfo(rendition);
  return h("figure.rendition", { "data-sha256": rendition.sha256, "data-kind": rendition.kind, "data-content": entry.content },
    isUnavailable ? renderFile(context, ref)
      : isText ? renderTextRendition(context, ref, entry, open)
        : renderFile(context, rendition, { name: filename, isRendition: true }),
    sent ? !isText && renderSentText("code.label", sent) : entry.label && h("code.label", {}, entry.label),
    entry.content !== "member_name"
      && h("figcaption", {}, isDownloadable ? renderDownloadLink(context, rendition, filename, fileInfo) : fileInfo));
}

/** Renders the renditions in order, with those of each member of a container under its name. */
function renderRenditions(context, { ref, renditions }) {
  const groups = [];
  for (const entry of renditions) {
    if (!groups.length || groups.at(-1)[0].member !== entry.member) groups.push([]);
    groups.at(-1).push(entry);
  }
  return h(groups.length > 1 ? "div.members" : "div", {}, groups.map((entries) => {
    const [{ member, content }] = entries;
    const fileCount = entries.filter((entry) => !entry.content).length;
    const figures = h(fileCount > 1 ? "div.gallery" : "div.stack", {},
      entries.map((entry) => renderRendition(context, ref, entry, fileCount < 3 && groups.length < 10)));
    if (!member) return figures;
    const name = h("bdi");
    if (content === "member_name" && !context.unavailable[ref.sha256]) {
      loadRenditionText(context, entries[0]).then((text) => setChildren(name, text.replace(/^"|"$/g, "")));
    }
    return h("section.member", {}, h("h5", {}, name, h("small", {}, member)), figures);
  }));
}

function renderSentColumn(context, part, isUnchanged) {
  const renderNotes = (selector, texts) => part.sent_notes?.map((sent) => renderSentText(selector, sent))
    ?? texts.map((text) => h(selector, {}, text));
  return h("div.sent", {},
    h("h4", {}, !context.isTextRecorded && part.renditions.some(({ rendition }) => rendition.kind === "text")
      ? "Converted for the model, before any masks" : `Sent to the model${isUnchanged ? " unchanged" : ""}`),
    part.reason ? h("div.placeholder-box", {}, renderChip(part.reason), renderNotes("code.placeholder", [part.placeholder]))
      : part.renditions.length || part.sent_notes?.length ? [renderRenditions(context, part), renderNotes("code.omission", part.notes)]
        : h("p.empty-state", {}, "Not recorded"),
    h("ul", {}, part.changes.map((change) => h("li", {}, change))));
}

export function renderAttachment(part, runContext, originalOnly) {
  const { ref, renditions, filename } = part;
  const context = { ...runContext, run: part.run };
  const unavailableReason = context.unavailable[ref.sha256];
  const isUnchanged = !hasChangedText(part) && renditions.length === 1 && renditions[0].rendition.sha256 === ref.sha256;
  const resultTitle = RESULT_TITLES[renditions[0]?.content];
  const showsOriginal = originalOnly || hasChangedText(part) || !(isUnchanged || resultTitle);
  const renderLink = (content) => (unavailableReason ? content : renderDownloadLink(context, ref, filename, content));
  const options = { name: filename, overlay: renderRegions(getRegions(part)), isExtracted: part.is_extracted };
  return h("div.attachment", {},
    h("p.name", {},
      resultTitle ? h("span", {}, `${resultTitle} `, renderLink(h("bdi", {}, filename))) : ref.name && h("bdi", {}, ref.name),
      h("code", {}, part.id), unavailableReason && renderChip(unavailableReason)),
    h("div.comparison", {},
      showsOriginal && h("div.original", {}, h("h4", {}, "Original"),
        h("figure", {}, renderFile(context, ref, options), h("figcaption", {}, renderLink(formatFileInfo(ref))))),
      !originalOnly && renderSentColumn(context, part, isUnchanged)));
}

export function renderCitation({ check, ref, run }, { tenant }) {
  return h("p.note.citation", {}, "Cites ",
    renderPageLink({ run, tenant }, ref, check.page, [h("bdi", {}, ref.name ?? check.media_id), `, page ${check.page}`]),
    " ", renderChip(check.is_verified ? "verified" : "unverified"));
}
