// The run list page: a filter form, which mirrors the URL, and a table of groups of runs.

import {
  fetchJson, formatCost, formatCount, formatModelName, formatNumber, h, joinFields, renderBrand,
  renderStatus, setChildren, showError, startPolling, toQuery,
} from "./dom.js";

const PAGE_SIZE = 50;
const STATUSES = [
  "running", "waiting_client_tool", "waiting_human_input", "waiting_approval", "success", "incomplete",
  "max_iterations", "budget_exceeded", "blocked", "cancelled", "error",
];
const COLUMNS = ["Run", "Status", "Steps", "Cost", "Agent", "Started"];

/** Returns the Unix time of the local midnight that is `dayCount` days after the start of `date`. */
function toUnixTime(date, dayCount) {
  const time = new Date(`${date}T00:00`);
  return time.setDate(time.getDate() + dayCount) / 1000 || null;
}

function renderFilterForm(params) {
  const renderField = (label, name, attributes) => h("label", {}, label, h("input", { name, ...attributes }));
  const form = h("form.filters", { role: "search", autocomplete: "off", onsubmit: () => false },
    renderField("Search", "q", { type: "search", placeholder: "Id, input or answer" }),
    h("label", {}, "Status", h("select", { name: "status" }, h("option", { value: "" }, "any"),
      STATUSES.map((value) => h("option", { value }, value.replaceAll("_", " "))))),
    renderField("Agent", "agent"),
    renderField("Model", "model"),
    renderField("Tenant", "tenant", { readonly: params.has("group") }),
    renderField("Metadata", "metadata", { placeholder: "key=value" }),
    renderField("From", "from", { type: "date" }),
    renderField("To", "to", { type: "date" }));
  // A control discards an invalid status or date, so a malformed URL falls back to no filter.
  for (const control of form.elements) control.value = params.get(control.name) ?? "";
  form.elements.status.value ||= "";
  return form;
}

function renderRunRow(run, { tenant }) {
  const startedAt = new Date(run.started_at * 1000);
  const row = h(run.is_match ? "tr.match" : "tr.ancestor", { "data-depth": run.depth },
    h("td.task", {},
      h("a", { href: `#${toQuery({ run: run.run_id, tenant })}`, dir: "auto" }, run.input || run.run_id),
      run.answer && h("p", { dir: "auto" }, run.answer),
      h("small", {}, joinFields(run.depth > 0 && "sub-agent", tenant && `tenant ${tenant}`, run.run_id))),
    h("td", {}, renderStatus(run), run.failure_count > 0 && h("small.error", {}, formatCount(run.failure_count, "failure"))),
    h("td.steps", {}, formatNumber(run.step_count)),
    h("td.cost", {}, run.cost === null ? h("span.muted", { title: "The price is unknown." }, "n/a") : formatCost(run.cost)),
    h("td.agent", { title: `${run.agent}\n${formatModelName(run)}` }, h("p", {}, run.agent), h("small", {}, formatModelName(run))),
    h("td.started", {}, h("p", {}, startedAt.toLocaleDateString([], { dateStyle: "medium" })),
      h("small", {}, startedAt.toLocaleTimeString())));
  row.style.setProperty("--depth", Math.min(run.depth, 4));
  return row;
}

function renderGroup(group, filters) {
  const { tenant, group_id, conversation_id, match_count, runs } = group;
  const isTruncated = !filters.group && match_count > runs.filter((run) => run.is_match).length;
  const isChain = runs.filter((run) => !run.depth).length > 1 || runs.some((run) => !run.depth && group_id !== `run:${run.run_id}`);
  const title = conversation_id !== null ? `Conversation ${conversation_id}` : isChain ? "Chain of runs" : isTruncated && "Run with sub-agents";
  const scope = { group: group_id, tenant: tenant || null };
  return h("tbody", {},
    title && h("tr.group", {}, h("th", { colspan: COLUMNS.length, scope: "rowgroup" }, h("div", {},
      h("a", { href: `#${toQuery(scope)}` }, title),
      isTruncated && h("a", { href: `#${toQuery({ ...filters, ...scope })}` }, `Show all ${formatCount(match_count, "run")}`)))),
    runs.map((run) => renderRunRow(run, group)));
}

function renderPage({ groups, run_count, item_count, offset }, filters) {
  const renderPageLink = (label, start) => h("a", { href: `#${toQuery({ ...filters, offset: start || null })}` }, label);
  const [previousLabel, nextLabel] = filters.group ? ["Earlier", "Later"] : ["Newer", "Older"];
  const end = Math.min(offset + PAGE_SIZE, item_count);
  const isFiltered = Object.keys(filters).length > 0;
  return [
    h("div.bar", {}, h("h1", {}, formatCount(run_count, "run")),
      item_count < run_count && h("span.muted", {}, `in ${formatCount(item_count, "group")}`),
      filters.id && h("span.muted", {}, `with the id ${filters.id}`),
      isFiltered && h("a.total", { href: "#" }, "Clear filters")),
    groups.length
      ? h("table", {}, h("thead", {}, h("tr", {}, COLUMNS.map((name) => h(`th.${name.toLowerCase()}`, {}, name)))),
        groups.map((group) => renderGroup(group, filters)))
      : h("p.empty-state", {}, isFiltered ? "No run matches these filters." : "Runs appear here as soon as an agent writes to this database."),
    (offset > 0 || end < item_count) && h("nav.bar", {},
      offset > 0 && renderPageLink(previousLabel, Math.max(0, offset - PAGE_SIZE)),
      h("span.muted", {}, `${formatNumber(offset + 1)}–${formatNumber(end)} of ${formatNumber(item_count)}`),
      end < item_count && renderPageLink(nextLabel, end)),
  ];
}

/** Renders the page into `root`, with the filters and the offset in `params`. */
export function mountRunListPage(root, params) {
  const [form, results] = [renderFilterForm(params), h("section")];
  let offset = Math.min(Math.max(parseInt(params.get("offset")) || 0, 0), 2 ** 31 - 1);
  let rendered = {};
  let isLoading = false;
  const getFilters = () => Object.fromEntries(
    [...new FormData(form), ["group", params.get("group")], ["id", params.get("id")]].filter(([, value]) => value));
  const getLocation = () => `#${toQuery({ ...getFilters(), offset: offset || null })}`;

  // At most one fetch is in flight, so that typing does not queue a search for each character.
  async function refreshRuns() {
    if (isLoading) return;
    const [filters, url] = [getFilters(), getLocation()];
    const { id, from, to, ...query } = filters;
    if (query.group) query.tenant ??= "";
    isLoading = true;
    const page = await fetchJson("runs", {
      ...query, run: id, started_from: toUnixTime(from, 0), started_before: toUnixTime(to, 1),
      offset, limit: PAGE_SIZE, version: url === rendered.url ? rendered.version : null,
    }).catch((error) => error);
    isLoading = false;
    if (!form.isConnected) return;
    if (url !== getLocation()) return refreshRuns();
    if (page instanceof Error) {
      // The previous results would appear to match the new filters.
      if (url !== rendered.url) {
        rendered = {};
        setChildren(results);
      }
      throw page;
    }
    if (!page) return;
    const json = JSON.stringify([url, { ...page, version: null }]);
    if (json !== rendered.json) {
      const focusedHref = results.querySelector("a:focus")?.href;
      setChildren(results, renderPage(page, filters));
      [...results.querySelectorAll("a")].find((link) => link.href === focusedHref)?.focus({ preventScroll: true });
    }
    rendered = { url, json, version: page.version };
  }

  form.oninput = ({ target }) => {
    offset = 0;
    // Typing would add a history entry for each character.
    history[target.matches("select") ? "pushState" : "replaceState"](null, "", getLocation());
    refreshRuns().then(() => showError(), showError);
  };

  document.title = "Runs · foveate";
  setChildren(root, h("header", {}, renderBrand()), h("main.runs", {}, form, results));
  startPolling(form, refreshRuns);
}
