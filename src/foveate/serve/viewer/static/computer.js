// Draws the actions of a computer call on the screenshot that they refer to.

import { renderFile } from "./attachment.js";
import { formatNumber, h } from "./dom.js";

const CLICK_NAMES = { 1: "click", 2: "double click", 3: "triple click" };
const formatPoint = (point) => `(${point.map(Math.round).join(", ")})`;
const renderKeys = (keys) => keys.map((key, index) => [index > 0 && "+", h("kbd", {}, key === " " ? "Space" : key)]);

function describeAction({ type, x, y, button, count, keys, text, dx, dy, path, region, seconds, url }) {
  const formatScroll = (distance, forward, backward) =>
    distance && ` ${distance > 0 ? forward : backward} ${formatNumber(Math.round(Math.abs(distance)))} px`;
  const heldKeys = keys.length > 0 && [type.startsWith("key") ? " " : " with ", renderKeys(keys)];
  const description = {
    click: [button !== "left" && `${button} `, CLICK_NAMES[count] ?? `click ${count} times`],
    drag: path.length > 0 && `drag from ${formatPoint(path[0])} to ${formatPoint(path.at(-1))}`,
    scroll: ["scroll", formatScroll(dy, "down", "up"), formatScroll(dx, "right", "left")],
    zoom: region && `zoom from ${formatPoint(region.slice(0, 2))} to ${formatPoint(region.slice(2))}`,
    type: ["type ", h("kbd", { dir: "auto" }, text)],
    keys: "press",
    navigate: ["navigate to ", h("code", {}, url)],
  }[type] ?? type.replace("_", " ");
  return [description, heldKeys, x !== null && ` at ${formatPoint([x, y])}`,
    type === "keys" && count > 1 && ` ${count} times`, seconds && ` for ${seconds} s`];
}

/** Returns the SVG path of a line through `points` that ends in an arrowhead. */
function buildArrowPath(points, headLength) {
  const [[fromX, fromY], [x, y]] = points.slice(-2);
  const angle = Math.atan2(y - fromY, x - fromX);
  const getBarb = (offset) => [x - headLength * Math.cos(angle + offset), y - headLength * Math.sin(angle + offset)];
  return `M${points.join("L")}M${getBarb(0.5)}L${x},${y}L${getBarb(-0.5)}`;
}

/** Returns the `point` of an action's marker and the SVG path `d` of its shape, where it has them. */
function getGeometry({ type, x, y, dx, dy, path, region }, pointer, width) {
  if (type === "drag") return { point: path[0], d: buildArrowPath(path, width / 50) };
  if (type === "zoom") {
    const [left, top, right, bottom] = region;
    return { point: [left, top], d: `M${left},${top}H${right}V${bottom}H${left}z` };
  }
  if (!["click", "move", "scroll", "mouse_down", "mouse_up"].includes(type)) return {};
  const point = x === null ? pointer : [x, y];
  if (type !== "scroll" || !point || !(dx || dy)) return { point };
  // The arrow has a fixed length, because the distance can exceed the screen.
  const scale = width / 10 / Math.hypot(dx, dy);
  return { point, d: buildArrowPath([point, [point[0] + dx * scale, point[1] + dy * scale]], width / 50) };
}

/** Renders the result of `serialize_computer_action`. Coordinates are pixels of `size`. */
export function renderComputerAction({ actions, size: [width, height], screenshot }, context) {
  const [markers, paths] = [[], []];
  let pointer;
  const items = actions.map((action, index) => {
    const { point, d } = getGeometry(action, pointer, width);
    pointer = action.path.at(-1) ?? point ?? pointer;
    const isOutside = point && (point[0] > width || point[1] > height);
    if (d) paths.push(h("path.halo", { d }), h("path", { d }));
    if (point && !isOutside) {
      const marker = h("span.marker", { "data-type": action.type, "data-count": action.count }, h("b", {}, `${index + 1}`));
      Object.assign(marker.style, { left: `${100 * point[0] / width}%`, top: `${100 * point[1] / height}%` });
      markers.push(marker);
    }
    return h("li", {}, h("b", {}, `${index + 1}`),
      h("p", {}, describeAction(action), isOutside && h("span.error", {}, ` outside the ${width}×${height} screenshot`)));
  });
  const overlay = [h("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" }, paths), markers];
  const isCaptureOnly = actions.every(({ type }) => type === "screenshot");
  return h("div.computer", {},
    screenshot && !isCaptureOnly && h("figure", {},
      renderFile({ ...context, run: screenshot.run }, screenshot.ref, { overlay }),
      h("figcaption", {}, `On ${screenshot.id}, in ${width}×${height} coordinates`)),
    h("ol", {}, items));
}
