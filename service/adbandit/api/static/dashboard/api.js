// The HTTP client, and the API key that it sends.

const KEY_STORAGE_NAME = "adbanditKey";
const DEFAULT_TIMEOUT_MS = 15_000;

export const ID_PATTERN = "[A-Za-z0-9][\\w.\\-]{0,63}";

/** `status` is undefined if no response arrived. `errors` lists the invalid fields of a 422. */
export class ApiError extends Error {
  constructor(message, status, errors = []) {
    super(message);
    Object.assign(this, { status, errors });
  }
}

// The advertiser's page keeps its key here, so that it does not replace the tab's stored key.
let linkKey;

export const setLinkKey = (key) => (linkKey = key);
export const hasApiKey = () => KEY_STORAGE_NAME in sessionStorage;
export const clearApiKey = () => sessionStorage.removeItem(KEY_STORAGE_NAME);

export function storeApiKey(key) {
  // A header value is a byte string, which the service decodes as UTF-8.
  sessionStorage.setItem(KEY_STORAGE_NAME, String.fromCharCode(...new TextEncoder().encode(key)));
}

export async function sendRequest(method, path, { body, headers, signal } = {}) {
  const response = await fetch(path, {
    method,
    headers: { authorization: `Bearer ${linkKey ?? sessionStorage.getItem(KEY_STORAGE_NAME)}`, ...headers },
    body: body && JSON.stringify(body),
    cache: "no-store",
    signal: signal ?? AbortSignal.timeout(DEFAULT_TIMEOUT_MS),
  }).catch(() => {
    const consequence = method === "GET" ? "" : ", so the change may or may not have been applied";
    throw new ApiError(`The service did not respond${consequence}`);
  });
  if (response.ok) return response;
  const { detail, errors } = await response.json().catch(() => ({}));
  throw new ApiError(detail ?? `The service responded with status ${response.status}`, response.status, errors);
}

export async function fetchJson(path) {
  return (await sendRequest("GET", path)).json();
}

/** Returns a placement, an ad or a campaign, with the ETag for a conditional write. */
export async function fetchResource(path) {
  const response = await sendRequest("GET", path);
  return { value: await response.json(), etag: response.headers.get("etag") };
}
