// Draws the losses that a model's file records.

import { getElement, getElementOfType } from "./dom.js";

/** The plot's edges within the picture, whose other parts hold the labels. */
const FRAME = { left: 30, right: 236, top: 8, bottom: 112 };
const LABEL_GAP = 5;
/** From the top of a label to its base line. */
const LABEL_HEIGHT = 9;

const svg = getElementOfType("curve", SVGSVGElement);

/**
 * @param {string} tag
 * @param {Record<string, unknown>} attributes
 */
function add(tag, attributes, text = "") {
  const node = document.createElementNS(svg.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, `${value}`);
  node.textContent = text;
  svg.append(node);
}

/**
 * `curve` should be pairs of a step and a loss, but a file may hold anything.
 * @param {unknown} curve
 */
export function drawCurve(curve) {
  svg.replaceChildren();
  getElement("training").hidden = true;
  if (!Array.isArray(curve)) return;
  const points = curve
    .map((pair) => ({ step: pair?.[0], loss: pair?.[1] }))
    .filter(({ step, loss }) => Number.isFinite(step) && Number.isFinite(loss));
  const lastStep = Math.max(...points.map((point) => point.step));
  const lowest = Math.min(...points.map((point) => point.loss));
  const highest = Math.max(...points.map((point) => point.loss));
  if (!(lastStep > 0 && highest > lowest)) return;

  const { left, right, top, bottom } = FRAME;
  const x = (/** @type {number} */ step) => left + ((right - left) * step) / lastStep;
  const y = (/** @type {number} */ loss) =>
    top + ((bottom - LABEL_GAP - top) * (highest - loss)) / (highest - lowest);
  add("polyline", { class: "axis", points: [left, top, left, bottom, right, bottom] });
  add("polyline", { points: points.map(({ step, loss }) => [x(step), y(loss)]) });

  /** @type {(x: number, y: number, text: string) => void} */
  const label = (x, y, text) => add("text", { x, y, "text-anchor": "end" }, text);
  for (const loss of [lowest, highest]) {
    label(left - LABEL_GAP, y(loss) + LABEL_HEIGHT / 2, loss.toFixed(2));
  }
  label(right, bottom + LABEL_GAP + LABEL_HEIGHT, `step ${lastStep.toLocaleString("en")}`);
  getElement("training").hidden = false;
}
