// The charts of tokens, cache hits and cost by step.

import { formatCost, formatNumber, h } from "./dom.js";

const CHARTS = [
  { title: "Tokens", getValue: (step) => step.input_tokens + step.output_tokens, format: formatNumber },
  {
    title: "Cache hits",
    getValue: (step) => step.cached_tokens / step.input_tokens,
    format: (fraction) => `${Math.round(fraction * 100)}%`,
    fixedMax: 1,
  },
  { title: "Cost", getValue: (step) => step.cost ?? NaN, format: formatCost },
];

/** Renders a bar chart. All bars are one SVG path, so the node count is the same for any run. */
function renderChart({ title, getValue, format, fixedMax }, steps, selectedStep, selectStep) {
  const values = steps.map(getValue);
  const maxValue = fixedMax ?? values.reduce((max, value) => Math.max(max, value || 0), 0);
  const columnCount = Math.max(steps.length, 12);
  const barWidth = steps.length > 100 ? 1 : 0.8;
  const buildBarPath = (value, index) => (value > 0 ? `M${index} 1v${-value / maxValue}h${barWidth}V1z` : "");
  const selectedValue = values[selectedStep - 1];
  function onclick(event) {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    selectStep(1 + Math.floor(((event.clientX - left) / width) * columnCount));
  }
  const label = `${title} by step`;
  return h("figure.chart", {},
    h("figcaption", {}, title, h("b", {}, Number.isFinite(selectedValue) ? format(selectedValue) : "n/a"),
      !fixedMax && maxValue > 0 && h("small.desktop-only", {}, `peak ${format(maxValue)}`)),
    h("svg", { viewBox: `0 0 ${columnCount} 1`, preserveAspectRatio: "none", role: "img", "aria-label": label, onclick },
      h("path", { d: values.map(buildBarPath).join("") }),
      h("path.selected", { d: buildBarPath(selectedValue, selectedStep - 1) })));
}

export const renderCharts = (steps, selectedStep, selectStep) =>
  CHARTS.map((chart) => renderChart(chart, steps, selectedStep, selectStep));
