// Paints the backdrop of the text: the last continuation, the surprisal, or one unit's output.

import { inspectText } from "./api.js";
import { createElement, formatPercent, formatVisibly, getElement, getSelect } from "./dom.js";
import { showError } from "./errors.js";
import { readLabel, readNumber } from "./settings.js";

/** @typedef {import("./api.js").TokenInspection} TokenInspection */
/** @typedef {{start: number, text: string, inspection: TokenInspection}} InspectedSpan */

/** The loss with the strongest colour: a probability of 1/400, as in `charrnn inspect`. */
const MAX_LOSS = 6;
const LISTED_PREDICTION_COUNT = 3;
/** The model reads this much text before the visible text, which is otherwise without context. */
const CONTEXT_LENGTH = 1000;

const graphemeSegmenter = new Intl.Segmenter();

/**
 * Returns the first offset in the text of `container` that is displayed below `y`.
 * @param {HTMLElement} container
 * @param {number} y
 */
function findOffsetBelow(container, y) {
  const range = new Range();
  let offset = 0;
  const walker = document.createTreeWalker(container, NodeFilter.SHOW_TEXT);
  for (let node = walker.nextNode(); node instanceof Text; node = walker.nextNode()) {
    range.selectNodeContents(node);
    if (range.getBoundingClientRect().bottom <= y) {
      offset += node.length;
      continue;
    }
    let [low, high] = [0, node.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      range.setEnd(node, middle + 1);
      if (range.getBoundingClientRect().bottom > y) high = middle;
      else low = middle + 1;
    }
    return offset + low;
  }
  return offset;
}

/**
 * Pairs each grapheme of `text` with its inspection. The server normalises the text, which can
 * change the number of characters in a grapheme.
 * @param {string} text
 * @param {number} textStart
 * @param {TokenInspection[]} inspections
 * @returns {Generator<InspectedSpan>}
 */
function* alignInspections(text, textStart, inspections) {
  let index = 0;
  for (const { segment, index: offset } of graphemeSegmenter.segment(text)) {
    const parts = [];
    for (const char of segment.normalize().replace(/[\x85\u2028\u2029]/, "\n")) {
      if (inspections[index]?.char === char) parts.push(inspections[index++]);
    }
    const last = parts.at(-1);
    if (!last) continue;
    const loss = last.loss === null ? null : parts.reduce((sum, part) => sum + (part.loss ?? 0), 0);
    yield { start: textStart + offset, text: segment, inspection: { ...last, loss } };
  }
}

/** @param {InspectedSpan} span */
function createSpanElement({ text, inspection }) {
  const element = createElement("span", text);
  const intensity = inspection.activation ?? Math.min(1, (inspection.loss ?? 0) / MAX_LOSS);
  if (!inspection.known) element.className = "unknown";
  else element.className = intensity < 0 ? "negative" : "positive";
  element.style.setProperty("--intensity", `${Math.round(100 * Math.abs(intensity))}%`);
  return element;
}

/**
 * @param {InspectedSpan} span
 * @param {import("./api.js").TokenProbability[]} predictions
 */
function describeSpan({ text, inspection }, predictions) {
  const quoted = `“${formatVisibly(text)}”`;
  if (!inspection.known) return `${quoted} is not in the model’s vocabulary.`;
  if (inspection.activation !== null) {
    return `After ${quoted} the unit outputs ${inspection.activation.toFixed(2)}.`;
  }
  if (inspection.loss === null) return "";
  const topPredictions = predictions
    .slice(0, LISTED_PREDICTION_COUNT)
    .map(([char, probability]) => `“${formatVisibly(char)}” ${formatPercent(probability)}`);
  const sentence = `The model gave ${quoted} ${formatPercent(Math.exp(-inspection.loss))}.`;
  return predictions.length ? `${sentence} Most probable: ${topPredictions.join(", ")}.` : sentence;
}

export class Highlighter {
  /** The limit on the text of one request. */
  maxLength = 0;

  #editor;
  #backdrop = getElement("backdrop");
  #viewport = getElement("sheet");
  /** @type {InspectedSpan[]} */
  #spans = [];
  /** The text from its start to the last span, when it was inspected. */
  #inspectedText = "";
  /** The settings under which it was inspected. */
  #inspectedSettings = "";
  #isRequestPending = false;
  #isStale = false;

  /** @param {import("./editor.js").Editor} editor */
  constructor(editor) {
    this.#editor = editor;
    this.#viewport.addEventListener("scroll", () => this.#requestInspection());
    window.addEventListener("resize", () => this.#requestInspection());
    editor.textarea.addEventListener("selectionchange", () => this.#describeCaret());
  }

  /** Forgets the inspections, which came from another model. */
  reset() {
    this.#spans = [];
    this.update();
  }

  /** Repaints after a change to the text or a setting. */
  update() {
    const mode = getSelect("colour").value;
    getElement("unit-fields").hidden = mode !== "unit";
    getElement("legend").hidden = mode === "none";
    getElement("legend-low").textContent = mode === "unit" ? "−1" : "expected";
    getElement("legend-high").textContent = mode === "unit" ? "+1" : "surprising";
    getElement("scale").classList.toggle("signed", mode === "unit");
    this.#paint();
    this.#requestInspection();
  }

  #readSettings() {
    const isByUnit = getSelect("colour").value === "unit";
    const unit = isByUnit && { layer: readNumber("layer"), unit: readNumber("unit") ?? 0 };
    return { label: readLabel(), ...unit };
  }

  /** Sends one request at a time, so that colours keep arriving while the text grows. */
  async #requestInspection() {
    this.#isStale = true;
    if (this.#isRequestPending) return;
    this.#isRequestPending = true;
    while (this.#isStale && getSelect("colour").value !== "none") {
      this.#isStale = false;
      await this.#inspectVisibleText().catch((error) => {
        // A stale request's field may have been corrected meanwhile.
        if (!this.#isStale) showError(error);
      });
    }
    this.#isRequestPending = false;
  }

  async #inspectVisibleText() {
    // Half a view on either side is included, so that short scrolls show no uncoloured text.
    const { top, bottom, height } = this.#viewport.getBoundingClientRect();
    const start = findOffsetBelow(this.#backdrop, top - height / 2);
    const contextStart = Math.max(0, start - CONTEXT_LENGTH);
    const visibleEnd = findOffsetBelow(this.#backdrop, bottom + height / 2);
    const text = this.#editor.text.slice(0, Math.min(visibleEnd, contextStart + this.maxLength));
    const settings = this.#readSettings();

    const requestText = text.slice(contextStart).toWellFormed();
    const { readings, label } = await inspectText({ text: requestText, ...settings });
    const spans = alignInspections(requestText, contextStart, readings);
    this.#spans = spans.filter((span) => span.start >= start).toArray();
    this.#inspectedText = text;
    this.#inspectedSettings = JSON.stringify(settings);
    getElement("legend-label").textContent = label === null ? "" : `as “${label}”`;
    this.#paint();
  }

  /** Returns the spans that precede the first change since the inspection. */
  #listValidSpans() {
    const hasSameSettings = this.#inspectedSettings === JSON.stringify(this.#readSettings());
    if (getSelect("colour").value === "none" || !hasSameSettings) return [];
    const { text } = this.#editor;
    let commonLength = 0;
    while (commonLength < text.length && text[commonLength] === this.#inspectedText[commonLength]) {
      commonLength++;
    }
    return this.#spans.filter((span) => span.start + span.text.length <= commonLength);
  }

  #paint() {
    const { text, continuationStart } = this.#editor;
    const fragment = new DocumentFragment();
    let paintedEnd = 0;
    for (const span of this.#listValidSpans()) {
      if (span.start > paintedEnd) fragment.append(text.slice(paintedEnd, span.start));
      fragment.append(createSpanElement(span));
      paintedEnd = span.start + span.text.length;
    }
    if (getSelect("colour").value === "none" && continuationStart !== null) {
      const continuation = createElement("span", text.slice(continuationStart));
      continuation.className = "continuation";
      fragment.append(text.slice(0, continuationStart), continuation);
      paintedEnd = text.length;
    }
    this.#backdrop.replaceChildren(fragment, text.slice(paintedEnd));
    this.#describeCaret();
  }

  /** States the figures of the character before the caret, for users who cannot see colours. */
  #describeCaret() {
    const spans = this.#listValidSpans();
    const caret = this.#editor.textarea.selectionEnd;
    const index = spans.findIndex((span) => span.start + span.text.length === caret);
    const previous = spans.slice(0, index).findLast((span) => span.inspection.known);
    const predictions = previous?.inspection.next ?? [];
    getElement("caret-details").textContent =
      index < 0 ? "" : describeSpan(spans[index], predictions);
  }
}
