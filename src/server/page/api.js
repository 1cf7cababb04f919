// The client of the server's API.

/**
 * @typedef {object} ModelDescription
 * @property {string} name
 * @property {{layers: number, hidden: number}} shape
 * @property {number} parameters
 * @property {"text" | "lines"} mode
 * @property {string | null} item_end
 * @property {string} item_separator
 * @property {string[]} labels
 * @property {number} temperature
 * @property {{val_loss?: unknown, curve?: unknown} | null} training
 * @property {number} max_scored_chars
 */

/** @typedef {[char: string, probability: number]} TokenProbability */

/**
 * @typedef {object} TokenInspection
 * @property {string} char
 * @property {boolean} known
 * @property {number | null} loss
 * @property {number | null} activation
 * @property {TokenProbability[]} next
 */

/** @typedef {{readings: TokenInspection[], label: string | null, next: TokenProbability[]}} Inspection */
/** @typedef {{text: string, label?: string}} Choice */
/** @typedef {{choices: Choice[], seed: number, notices?: string[]}} Completion */
/** @typedef {Record<string, unknown>} RequestBody */

const NO_RESPONSE = "The server does not respond. Is charrnn serve still running?";
const EVENT_PREFIX = "data: ";
const EVENT_END = "\n\n";

/** Dispatches "restart" when a response comes from another process than the previous one. */
export const serverEvents = new EventTarget();

/** @type {string | null} */
let serverInstance = null;

/** An error of the API. Its message quotes field names in backticks. */
export class ApiError extends Error {
  /** @param {{message: string, param?: string | null}} error */
  constructor({ message, param }) {
    super(message);
    this.field = param;
  }
}

/**
 * @param {Error} error
 * @returns {never}
 */
function rethrowNetworkError(error) {
  throw error.name === "AbortError" ? error : new ApiError({ message: NO_RESPONSE });
}

/**
 * Sends a GET request or, with `body`, a POST request.
 * @param {string} path
 * @param {RequestBody} [body]
 * @param {AbortSignal} [signal]
 */
async function sendRequest(path, body, signal) {
  const options = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
    signal,
  };
  const response = await fetch(path, options).catch(rethrowNetworkError);
  const previousInstance = serverInstance;
  serverInstance = response.headers.get("charrnn-instance");
  if (previousInstance !== null && previousInstance !== serverInstance) {
    serverEvents.dispatchEvent(new Event("restart"));
  }
  if (!response.ok) throw new ApiError((await response.json().catch(rethrowNetworkError)).error);
  return response;
}

/** @param {Parameters<typeof sendRequest>} request */
async function fetchJson(...request) {
  const response = await sendRequest(...request);
  return response.json().catch(rethrowNetworkError);
}

export const checkHealth = () => fetchJson("health");

/** @returns {Promise<ModelDescription>} */
export const fetchModel = () => fetchJson("playground/model");

/** @type {(body: RequestBody, signal?: AbortSignal) => Promise<Inspection>} */
export const inspectText = (body, signal) => fetchJson("playground/inspect", body, signal);

/** @type {(body: RequestBody, signal: AbortSignal) => Promise<Completion>} */
export const fetchCompletion = (body, signal) => fetchJson("v1/completions", body, signal);

/**
 * Yields the events of a streamed completion.
 * @param {RequestBody} body
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Completion>}
 */
export async function* streamCompletion(body, signal) {
  const response = await sendRequest("v1/completions", { ...body, stream: true }, signal);
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let incompleteEvent = "";
  for (;;) {
    const text = (await reader?.read().catch(rethrowNetworkError))?.value;
    if (text === undefined) throw new ApiError({ message: NO_RESPONSE });
    const events = (incompleteEvent + text).split(EVENT_END);
    incompleteEvent = events.pop() ?? "";
    for (const event of events) {
      const data = event.slice(EVENT_PREFIX.length);
      if (data === "[DONE]") return;
      const completion = JSON.parse(data);
      if (completion.error) throw new ApiError(completion.error);
      yield completion;
    }
  }
}
