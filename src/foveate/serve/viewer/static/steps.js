// The filmstrip and the step list of a run.

import { buildPreviewUrl } from "./attachment.js";
import { createVirtualList, formatNumber, h, renderChip } from "./dom.js";
import { OUTCOMES } from "./request.js";

const renderListbox = (id, label) => h("div", { id, role: "listbox", tabindex: 0, "aria-label": label });

/** Returns both elements, and a function `(rows, unavailable, selectedStep)` that updates them. */
export function createStepLists(run, tenant, selectStep) {
  const [filmstrip, stepList] = [renderListbox("filmstrip", "Filmstrip"), renderListbox("steps", "Steps")];
  filmstrip.hidden = true;

  /** Sets `image.src` once scrolling stops, so a thumbnail that scrolls past is never fetched. */
  async function loadAfterScroll(image, sha256) {
    for (let idleFrames = 0, lastOffset; idleFrames < 4; lastOffset = filmstrip.scrollLeft) {
      await new Promise(requestAnimationFrame);
      if (!image.isConnected) return;
      idleFrames = lastOffset === filmstrip.scrollLeft ? idleFrames + 1 : 0;
    }
    image.src = await buildPreviewUrl({ run, tenant }, sha256, 224);
  }

  const getAttributes = ({ step, failures, isMatch }) =>
    ({ onclick: () => selectStep(step), "data-failed": failures.length > 0, "data-match": isMatch });

  const updateFilmstrip = createVirtualList(filmstrip, { itemSize: 116, horizontal: true }, (row) => {
    const { thumbnail, unavailableReason, failures } = row;
    const content = thumbnail && !unavailableReason ? h("img", { alt: "" }) : renderChip(unavailableReason ?? failures[0]);
    if (content.tagName === "IMG") loadAfterScroll(content, thumbnail.sha256);
    return h("div.thumbnail", getAttributes(row), content,
      h("small", {}, `${row.step}`, thumbnail && failures.map((kind) => ` · ${kind}`)));
  });

  const updateStepList = createVirtualList(stepList, { itemSize: 52 }, (row) =>
    h("div.step", getAttributes(row),
      // A request that was not sent is not a step, so it has no number.
      h("small", {}, ["answered", "failed", "running"].includes(row.outcome) ? `${row.step}` : "–"),
      row.has_calls ? h("code", {}, `→ ${row.title}`) : h("span", {}, row.title ?? OUTCOMES[row.outcome][0]),
      h("small", {}, [...row.failures, ...(row.is_waiting ? ["waiting"] : []), ...row.placeholder_reasons].map(renderChip),
        row.input_tokens > 0 && `${formatNumber(row.input_tokens)} in · ${formatNumber(row.output_tokens)} out`)));

  function updateLists(rows, unavailable, selectedStep) {
    const frames = rows.filter((row) => row.thumbnail || row.failures.length)
      .map((row) => ({ ...row, unavailableReason: unavailable[row.thumbnail?.original_sha256] }));
    filmstrip.hidden = frames.length < 2 || !frames.some((row) => row.thumbnail);
    updateFilmstrip(frames, frames.findLastIndex(({ step }) => step <= selectedStep));
    updateStepList(rows, selectedStep - 1);
  }
  return { filmstrip, stepList, updateLists };
}
