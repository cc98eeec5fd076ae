// DOM, HTTP and formatting utilities. Data becomes a text node or an attribute value, never HTML.

import { getAuthHeaders } from "./auth.js";

const SVG_TAGS = new Set(["svg", "rect", "path"]);
const MAX_TEXT_LENGTH = 20000;

/** Creates an element in hyperscript style: `h("a.brand", {href, onclick}, ...children)`. */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value instanceof Promise) value.then((signedUrl) => node.setAttribute(name, signedUrl));
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  return setChildren(node, children);
}

/** Replaces the children of `node` and returns it. Arrays are flattened and falsy values skipped. */
export function setChildren(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return node;
}

export const toQuery = (params) =>
  new URLSearchParams(Object.entries(params).filter(([, value]) => value != null));

/** Fetches `path`, and throws an error with a displayable message unless the status is 2xx. */
export async function fetchOrThrow(path) {
  const response = await fetch(path, { headers: getAuthHeaders() }).catch(() => {
    throw new Error("Cannot connect to the viewer's server. Check that foveate ui is still running.");
  });
  if (response.ok) return response;
  const { detail = `The server responded with status ${response.status}.` } = await response.json().catch(() => ({}));
  // A validation error has one item for each invalid parameter.
  const message = Array.isArray(detail) ? detail.map(({ loc, msg }) => `${loc.at(-1)}: ${msg}.`).join(" ") : detail;
  throw Object.assign(new Error(message), { status: response.status });
}

export const fetchJson = async (endpoint, params) =>
  (await fetchOrThrow(`api/${endpoint}?${toQuery(params)}`)).json();

/** Displays `error` in the alert, or hides the alert if `error` is undefined. */
export function showError(error) {
  // A TypeError is a bug in the viewer, so its stack trace is also reported to the console.
  if (error instanceof TypeError) reportError(error);
  setChildren(document.getElementById("alert"), error?.message).hidden = !error;
}

/** Calls `refresh` immediately and then once a second, until `node` leaves the document. */
export async function startPolling(node, refresh) {
  while (node.isConnected) {
    if (!document.hidden) await refresh().then(() => showError(), showError);
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

export const formatNumber = (value) => value.toLocaleString("en");
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatCost = (usd) => `$${usd.toFixed(usd < 1 ? 4 : 2)}`;
export const formatModelName = (run) => run.model.replace(/@[^@]*$/, "");
export const joinFields = (...fields) => fields.filter(Boolean).join(" · ");

export function formatBytes(size) {
  if (size < 1000) return `${size}\xa0B`;
  return size < 1e6 ? `${Math.round(size / 1000)}\xa0kB` : `${(size / 1e6).toFixed(1)}\xa0MB`;
}

/** Renders `text`, truncated to MAX_TEXT_LENGTH with a button that expands it. */
export function renderText(selector, text) {
  const node = h(selector, { dir: "auto" }, text.slice(0, MAX_TEXT_LENGTH));
  if (text.length > MAX_TEXT_LENGTH) {
    const label = `Show ${formatNumber(text.length - MAX_TEXT_LENGTH)} more characters`;
    node.append(h("button", { onclick: () => setChildren(node, text) }, label));
  }
  return node;
}

export const renderChip = (value) => h("span.chip", { "data-value": value }, value.replaceAll("_", " "));
export const renderStatus = (run) => renderChip(run.abandoned ? "abandoned" : run.status);
export const renderBrand = () =>
  h("a.brand", { href: "#" }, h("img", { src: "static/icon.svg", alt: "" }), "foveate");

/**
 * Makes `container` a virtual list, which has DOM nodes only for the items in its viewport.
 * Each item is `itemSize` pixels long on the scroll axis.
 * Returns a function `(items, selectedIndex)` that updates the list.
 */
export function createVirtualList(container, { itemSize, horizontal = false }, renderItem) {
  const [startProperty, sizeProperty, scrollProperty, viewportProperty] = horizontal
    ? ["left", "width", "scrollLeft", "clientWidth"]
    : ["top", "height", "scrollTop", "clientHeight"];
  const track = container.appendChild(h("div.track"));
  const rendered = new Map();
  let items = [];
  let selectedIndex = -1;

  function renderVisibleItems() {
    const scrollOffset = container[scrollProperty];
    const start = Math.max(0, Math.floor(scrollOffset / itemSize) - 2);
    const end = Math.min(items.length, Math.ceil((scrollOffset + container[viewportProperty]) / itemSize) + 2);
    for (const [index, { node, key }] of rendered) {
      if (index >= start && index < end && key === JSON.stringify(items[index])) continue;
      node.remove();
      rendered.delete(index);
    }
    container.removeAttribute("aria-activedescendant");
    for (let index = start; index < end; index++) {
      const id = `${container.id}-${index}`;
      if (!rendered.has(index)) {
        const node = track.appendChild(renderItem(items[index]));
        Object.assign(node.style, { [startProperty]: `${index * itemSize}px`, [sizeProperty]: `${itemSize}px` });
        Object.assign(node, { id, role: "option", ariaPosInSet: index + 1, ariaSetSize: items.length });
        rendered.set(index, { node, key: JSON.stringify(items[index]) });
      }
      rendered.get(index).node.ariaSelected = index === selectedIndex;
      if (index === selectedIndex) container.setAttribute("aria-activedescendant", id);
    }
  }

  container.onscroll = renderVisibleItems;
  new ResizeObserver(renderVisibleItems).observe(container);
  return (newItems, newSelectedIndex) => {
    items = newItems;
    track.style[sizeProperty] = `${items.length * itemSize}px`;
    if (newSelectedIndex !== selectedIndex && newSelectedIndex >= 0) {
      const itemOffset = newSelectedIndex * itemSize;
      const minScroll = itemOffset + itemSize - container[viewportProperty];
      container[scrollProperty] = Math.min(itemOffset, Math.max(container[scrollProperty], minScroll));
    }
    selectedIndex = newSelectedIndex;
    renderVisibleItems();
  };
}
