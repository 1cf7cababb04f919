// Requests a continuation of the text, or a batch of items that begin with it.

import { streamCompletion } from "./api.js";
import { setStatus } from "./dom.js";
import { readNumber, readSamplingSettings } from "./settings.js";

/** The model is far faster than a reader, who could not otherwise watch or stop it. */
const CHARS_PER_SECOND = 150;

const waitForFrame = () => new Promise(requestAnimationFrame);

/**
 * Unlike `RegExp.escape`, this produces the syntax of Rust's regex crate.
 * @param {string} text
 */
const escapePattern = (text) => text.replace(/[\\.+*?()|[\]{}^$]/g, "\\$&");

/**
 * Yields the choices of each event, and shows the seed and any notices.
 * @param {import("./api.js").RequestBody & {seed?: string}} body
 * @param {AbortSignal} signal
 */
async function* streamChoices(body, signal) {
  const notices = [];
  for await (const completion of streamCompletion(body, signal)) {
    notices.push(...(completion.notices ?? []));
    setStatus([`Seed ${body.seed ?? completion.seed}`, ...notices].join(" · "));
    yield* completion.choices;
  }
}

/**
 * Replaces the text from `start` on with a continuation, but only once that has begun to arrive.
 * @param {import("./editor.js").Editor} editor
 * @param {number} start
 * @param {AbortSignal} signal
 */
export async function continueText(editor, start, signal) {
  const prompt = editor.text.slice(0, start).toWellFormed();
  const settings = readSamplingSettings();
  // The API matches the whole text. Here a pattern describes the continuation, and its length.
  const lengthFields = settings.match
    ? { match: `${escapePattern(prompt.normalize())}(?:${settings.match.replace(/^\^/, "")})` }
    : { max_tokens: readNumber("max_tokens") };

  let hasBegun = false;
  for await (const choice of streamChoices({ prompt, ...settings, ...lengthFields }, signal)) {
    const chars = [...choice.text];
    const startTime = performance.now();
    let shownCount = 0;
    while (shownCount < chars.length) {
      await waitForFrame();
      signal.throwIfAborted();
      if (!hasBegun) editor.beginContinuation(start);
      hasBegun = true;
      const dueCount = Math.ceil(((performance.now() - startTime) / 1000) * CHARS_PER_SECOND);
      editor.extendContinuation(chars.slice(shownCount, dueCount).join(""));
      shownCount = dueCount;
    }
  }
}

/**
 * Replaces the batch in `itemLists`, but only once a new item has arrived.
 * @param {import("./items.js").ItemLists} itemLists
 * @param {string} prompt
 * @param {AbortSignal} signal
 */
export async function generateItems(itemLists, prompt, signal) {
  const body = { prompt, ...readSamplingSettings(), n: readNumber("n"), echo: true };
  const items = [];
  for await (const { text, label } of streamChoices(body, signal)) {
    items.push({ text, label: body.label === undefined ? label : undefined });
    itemLists.setBatch(items);
  }
}
