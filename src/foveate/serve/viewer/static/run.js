// The run page: it loads a run, follows its updates, and displays the selected step.

import { renderCharts } from "./charts.js";
import {
  fetchJson, formatCost, formatCount, formatModelName, h, joinFields, renderBrand, renderStatus,
  setChildren, showError, startPolling, toQuery,
} from "./dom.js";
import { renderRequest } from "./request.js";
import { createStepLists } from "./steps.js";
import { renderTurns } from "./turns.js";

const LISTBOX_DELTAS = {
  ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1, PageDown: 10, PageUp: -10, End: Infinity, Home: -Infinity,
};

/** Renders the totals of a run, and names the requests besides its steps that they include. */
function renderTotals({ step_count: stepCount, tokens, cost, extra_requests: extraRequests }) {
  const extras = Object.entries(extraRequests).map(([purpose, count]) => formatCount(count, `${purpose} request`));
  return h("span.total", {},
    joinFields(formatCount(stepCount, "step"), formatCount(tokens, "token"), cost !== null && formatCost(cost)),
    h("small", {}, ` for this run${extras.length ? `, including ${extras.join(", ")}` : ""}`));
}

/**
 * Renders the page into `root`. Returns a function that selects a step, or the latest for null.
 * Its second argument selects the step that started a sub-agent's run instead.
 */
export function mountRunPage(root, run, tenant) {
  const [header, banner, charts, main] = [h("header"), h("div.banner"), h("div.charts"), h("main")];
  const { filmstrip, stepList, updateLists } = createStepLists(run, tenant, selectStep);
  const searchInput = h("input", { type: "search", placeholder: "Search this run", "aria-label": "Search this run" });
  const matchButton = h("button", { hidden: "", title: "Next match: n. Previous: N.", onclick: () => jumpTo(isMatch, 1) });
  const failureButton = h("button.error", { hidden: "", title: "Next failure: f. Previous: F.", onclick: () => jumpTo(isFailure, 1) });
  const turnList = h("details.turns", { ontoggle: () => turnList.open && updateTurns().catch(showError) });
  const getLocation = (id, params) => `#${toQuery({ run: id, tenant: tenant ?? "", ...params })}`;
  const renderRunLink = (label, id, params) => h("a", { href: getLocation(id, params), dir: "auto" }, label);
  const pages = new Map();
  let overview = { steps: [] };
  let matches = new Set();
  let renderedNodes = new Map();
  let [pinnedStep, pinnedChild, attempt, renderedKey] = [null, null, null, null];
  const getSelectedStep = () => Math.min(pinnedStep ?? Infinity, overview.steps.length);
  const isMatch = (row) => matches.has(row.step);
  const isFailure = (row) => row.failures.length > 0;

  /** The latest step is pinned only on request, so that the selection otherwise follows new steps. */
  function selectStep(step, isPinned = step < overview.steps.length) {
    if (step !== getSelectedStep()) attempt = null;
    pinnedStep = isPinned ? Math.max(1, step) : null;
    history.replaceState(null, "", getLocation(run, { step: pinnedStep }));
    updatePage().catch(showError);
  }

  /** Selects the next or the previous step that satisfies `predicate`, wrapping at the end. */
  function jumpTo(predicate, direction) {
    const steps = overview.steps.filter(predicate).map((row) => row.step);
    if (direction < 0) steps.reverse();
    const step = steps.find((candidate) => (candidate - getSelectedStep()) * direction > 0) ?? steps[0];
    if (step) selectStep(step, true);
  }

  async function updatePage() {
    if (!overview.steps.length) return;
    pinnedStep = overview.steps.find((row) => row.children.some((child) => child.run === pinnedChild))?.step ?? pinnedStep;
    pinnedChild = null;
    const [selectedStep, failureCount] = [getSelectedStep(), overview.failure_count];
    setChildren(failureButton, formatCount(failureCount, "failure"), " ", h("kbd", {}, "f")).hidden = !failureCount;
    setChildren(matchButton, formatCount(matches.size, "matching step"), " ", h("kbd", {}, "n")).hidden = !searchInput.value;
    setChildren(charts, renderCharts(overview.steps, selectedStep, selectStep));
    updateLists(overview.steps.map((row) => ({ ...row, isMatch: isMatch(row) })), overview.unavailable, selectedStep);
    return updateRequest();
  }

  async function updateMatches() {
    const q = searchInput.value;
    const steps = q ? await fetchJson("steps", { run, tenant, q }) : [];
    if (q === searchInput.value) matches = new Set(steps);
    await updatePage();
  }

  async function updateTurns() {
    const conversation = await fetchJson("turns", { run, tenant });
    if (overview.steps.length) setChildren(turnList, renderTurns(conversation, run, renderRunLink));
  }

  // At most one fetch is in flight, so that keyboard auto-repeat does not queue hundreds.
  let isLoading = false;
  async function updateRequest() {
    const step = getSelectedStep();
    const row = overview.steps[step - 1];
    const key = JSON.stringify([row, attempt, overview.purge_count, step >= overview.steps.length - 1 && overview.version]);
    if (isLoading || !row || key === renderedKey) return;
    isLoading = true;
    const request = await fetchJson("request", { run, tenant, step, attempt }).finally(() => (isLoading = false));
    if (!overview.steps.length) return;
    const previousNodes = renderedNodes;
    renderedNodes = new Map();
    function reuse(data, render) {
      const nodeKey = JSON.stringify([step, data, request.unavailable, request.is_recorded]);
      const node = (!renderedNodes.has(nodeKey) && previousNodes.get(nodeKey)) || render();
      renderedNodes.set(nodeKey, node);
      return node;
    }
    const links = row.children.map((child) => h("p.note.child", {}, renderRunLink(`Open the run of the sub-agent ${child.name}`, child.run)));
    function selectAttempt(number) {
      attempt = number;
      updateRequest().catch(showError);
    }
    const context = {
      tenant, pages, unavailable: request.unavailable, webImageTypes: overview.web_image_types,
      isTextRecorded: request.is_recorded || request.is_exact,
    };
    const scrollTop = main.dataset.step === `${step}` ? main.scrollTop : 0;
    setChildren(main, renderRequest(request, { step, links, selectAttempt, reuse }, context));
    [renderedKey, main.scrollTop, main.dataset.step] = [key, scrollTop, step];
    await updateRequest();
  }

  /** Removes everything that the page displays, because the run has been erased or never existed. */
  function clearPage() {
    [overview, renderedKey, renderedNodes] = [{ steps: [] }, null, new Map()];
    document.title = "foveate";
    setChildren(header, renderBrand());
    for (const node of [banner, turnList, charts]) setChildren(node);
    updateLists([], {}, 0);
    setChildren(main, h("p.empty-state", {}, "This run does not exist, or has been deleted."));
  }

  async function refreshOverview() {
    const response = await fetchJson("run", { run, tenant, version: overview.version }).catch((error) => {
      if (error.status !== 404) throw error;
      clearPage();
    });
    if (!response) return updateRequest();
    overview = { ...response, steps: response.steps.map((row, index) => ({ ...row, step: index + 1 })) };
    const { info, ended } = overview;
    document.title = `${info.agent} · foveate`;
    setChildren(header, renderBrand(), h("h1", {}, info.agent), renderStatus(info),
      h("span.muted", { title: info.model }, joinFields(formatModelName(info), tenant && `tenant ${tenant}`, run)),
      renderTotals(overview));
    setChildren(banner,
      ended?.error && h("span.error", {}, ended.error),
      ended?.partial && h("span", {}, `Reply truncated after: ${ended.partial.slice(-200)}`),
      overview.pending.map((call) => h("span", {}, "Waiting for ", h("code", {}, call.name))),
      info.parent_run_id && renderRunLink(`Started by a step of ${info.parent_run_id}`, info.parent_run_id, { child: run }),
      overview.retry_of && renderRunLink(`Retry of ${overview.retry_of}`, overview.retry_of));
    await updateMatches();
    await updateTurns();
  }

  document.onkeydown = (event) => {
    if (!main.isConnected || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.target.matches("input, select, audio, video")) return;
    const delta = { j: 1, k: -1, ...event.target.role === "listbox" && LISTBOX_DELTAS }[event.key];
    const action = delta ? () => selectStep(getSelectedStep() + delta) : {
      f: () => jumpTo(isFailure, 1), F: () => jumpTo(isFailure, -1),
      n: () => jumpTo(isMatch, 1), N: () => jumpTo(isMatch, -1), "/": () => searchInput.focus(),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  };
  let searchTimer;
  searchInput.oninput = () => {
    clearTimeout(searchTimer);
    searchTimer = setTimeout(() => updateMatches().catch(showError), 200);
  };
  searchInput.onkeydown = ({ key, shiftKey }) => {
    if (key === "Enter") updateMatches().then(() => jumpTo(isMatch, shiftKey ? -1 : 1), showError);
    if (key === "Escape") stepList.focus();
  };
  // A new step must not replace the one that is being read.
  main.onclick = main.oninput = ({ target }) => {
    if (pinnedStep === null && overview.steps.length && !target.closest("a")) selectStep(getSelectedStep(), true);
  };

  setChildren(root, header, banner, turnList, charts, filmstrip,
    h("div.split", {}, h("nav.sidebar", {}, h("div.bar", {}, searchInput, matchButton, failureButton), stepList), main));
  startPolling(main, refreshOverview);
  return (step, child = null) => {
    [pinnedStep, pinnedChild, attempt] = [step && Math.max(1, Math.floor(step)), child, null];
    updatePage().catch(showError);
  };
}
