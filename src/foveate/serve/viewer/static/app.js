// The entry point: authentication and client-side routing.

import { storeToken } from "./auth.js";
import { fetchJson } from "./dom.js";
import { mountRunListPage } from "./list.js";
import { mountRunPage } from "./run.js";

const root = document.getElementById("page");
let currentPage = {};

async function handleRoute() {
  const params = new URLSearchParams(location.hash.slice(1));
  if (params.has("token")) {
    // A browser never sends the URL fragment, so no access log contains the token. It is also
    // removed from the address bar here.
    const token = params.get("token");
    params.delete("token");
    history.replaceState(null, "", `#${params}`);
    await storeToken(token);
  }
  const run = params.get("run") || null;
  // The default tenant is "" in a URL, where a missing tenant means any, and null elsewhere.
  let tenant = params.get("tenant") || null;
  if (run !== null && !params.has("tenant") && !(run === currentPage.run && currentPage.tenant === null)) {
    const hash = location.hash;
    const tenants = await fetchJson("tenants", { run }).catch(() => []); // The run page reports errors.
    if (location.hash !== hash) return;
    if (tenants.length > 1) return location.replace(`#${new URLSearchParams({ id: run })}`);
    tenant = tenants[0] || null;
  }
  if (run === null) {
    currentPage = {};
    return mountRunListPage(root, params);
  }
  if (run !== currentPage.run || tenant !== currentPage.tenant) {
    currentPage = { run, tenant, goToStep: mountRunPage(root, run, tenant) };
  }
  currentPage.goToStep(Number(params.get("step")) || null, params.get("child"));
}

addEventListener("hashchange", handleRoute);
handleRoute();
