// Buttons for the most probable next characters and continuations.

import { fetchCompletion, inspectText } from "./api.js";
import { createElement, formatPercent, formatVisibly, getElement, sliceWellFormed } from "./dom.js";
import { showError } from "./errors.js";
import { readLabel } from "./settings.js";

/** These models are hardly affected by text further back. */
const CONTEXT_LENGTH = 1000;
const CONTINUATION_COUNT = 4;
/** Two or three words. */
const CONTINUATION_LENGTH = 16;
/** This limit keeps the search for items as fast as typing. */
const MAX_ITEM_LENGTH = 40;
/** Firefox restarts `event.detail` when the button under the pointer is replaced. */
const DOUBLE_CLICK_MS = 400;

/**
 * Removes the last word, which may be incomplete, unless it is the only one.
 * @param {string} text
 */
const removeLastWord = (text) => text.replace(/(?<=\S\s)\S+$/u, "");

export class Suggestions {
  #editor;
  #controller = new AbortController();
  #lastPickTime = -Infinity;

  /** @param {import("./editor.js").Editor} editor */
  constructor(editor) {
    this.#editor = editor;
    // The text keeps the focus, also during the second click of a double click.
    getElement("suggestions").addEventListener("mousedown", (event) => event.preventDefault());
  }

  /** Disables the buttons, which no longer fit the text, and cancels any pending request. */
  invalidate() {
    this.#controller.abort();
    for (const button of getElement("suggestions").querySelectorAll("button")) {
      button.disabled = true;
    }
  }

  /** @param {import("./api.js").ModelDescription} model */
  refresh(model) {
    this.invalidate();
    this.#controller = new AbortController();
    this.#fetchSuggestions(model, this.#controller.signal).catch(showError);
  }

  /**
   * @param {import("./api.js").ModelDescription} model
   * @param {AbortSignal} signal
   */
  async #fetchSuggestions(model, signal) {
    const isList = model.mode === "lines";
    const text = sliceWellFormed(this.#editor.text, this.#editor.text.length - CONTEXT_LENGTH);
    const label = readLabel();

    const { next } = await inspectText({ text, label }, signal);
    signal.throwIfAborted();
    const charButtons = next.map(([char, probability]) => {
      const isItemEnd = char === model.item_end;
      const button = this.#createButton(char, formatPercent(probability));
      if (isItemEnd) button.firstChild?.replaceWith("end");
      button.disabled = isItemEnd;
      return button;
    });
    getElement("characters").replaceChildren(...charButtons);

    const request = {
      prompt: text,
      label,
      max_tokens: isList ? MAX_ITEM_LENGTH : CONTINUATION_LENGTH,
      // Some continuations are empty, and some differ only in their last word.
      beam: 2 * CONTINUATION_COUNT,
    };
    // A text that is not a valid prompt, such as several items, has no continuations.
    const { choices } = await fetchCompletion(request, signal).catch(() => ({ choices: [] }));
    signal.throwIfAborted();
    const buttons = new Map();
    for (const choice of choices) {
      const addition = isList ? choice.text : removeLastWord(choice.text);
      if (addition === "" || buttons.has(addition)) continue;
      buttons.set(addition, this.#createButton(addition, label ? undefined : choice.label));
    }
    getElement("continuations").replaceChildren(...buttons.values().take(CONTINUATION_COUNT));
  }

  /**
   * @param {string} addition
   * @param {string} [annotation]
   */
  #createButton(addition, annotation) {
    const button = createElement("button", createElement("samp", formatVisibly(addition)));
    if (annotation) button.append(createElement("small", annotation));
    button.addEventListener("click", (event) => {
      // The second click of a double click may land on a suggestion that the user has not seen.
      const isRecent = event.timeStamp - this.#lastPickTime < DOUBLE_CLICK_MS;
      if (event.detail > 1 || (event.detail === 1 && isRecent)) return;
      this.#lastPickTime = event.timeStamp;
      this.#editor.appendSuggestion(addition);
    });
    return button;
  }
}
