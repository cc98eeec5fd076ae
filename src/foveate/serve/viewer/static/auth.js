// The access token. It is in localStorage, which unlike a cookie is private to one port of the host.

const STORAGE_KEY = "foveate.token";
const getToken = () => localStorage.getItem(STORAGE_KEY) ?? "none";
const encode = (text) => new TextEncoder().encode(text);

export const getAuthHeaders = (token = getToken()) => ({ authorization: `Bearer ${encodeURIComponent(token)}` });

/** Stores `token` if the server accepts it, so that an outdated link does not replace a valid token. */
export async function storeToken(token) {
  const response = await fetch("api/session", { method: "POST", headers: getAuthHeaders(token) });
  if (response.ok) localStorage.setItem(STORAGE_KEY, token);
}

/** Returns `url` with a signature, for an image, a player or a link, which cannot send a header. */
export async function signUrl(url) {
  const key = await crypto.subtle.importKey("raw", encode(getToken()), { name: "HMAC", hash: "SHA-256" }, false, ["sign"]);
  const signature = new Uint8Array(await crypto.subtle.sign("HMAC", key, encode(`/${url}`)));
  return `${url}&signature=${Array.from(signature, (byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}
