// DOM and formatting helpers. Text is only ever inserted as text, never as markup.

/**
 * Returns the element with `id`, which must be an instance of `type`.
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} type
 * @returns {T}
 */
export function getElementOfType(id, type) {
  const element = document.getElementById(id);
  if (!(element instanceof type)) throw new TypeError(`#${id} is not a ${type.name}`);
  return element;
}

/** @param {string} id */
export const getElement = (id) => getElementOfType(id, HTMLElement);

/** @param {string} id */
export const getInput = (id) => getElementOfType(id, HTMLInputElement);

/** @param {string} id */
export const getSelect = (id) => getElementOfType(id, HTMLSelectElement);

/** @param {string} id */
export const getButton = (id) => getElementOfType(id, HTMLButtonElement);

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {...(Node | string)} children
 */
export function createElement(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

/**
 * Sets the status line. A screen reader announces every assignment, so an equal text is skipped.
 * @param {string} text
 */
export function setStatus(text) {
  const status = getElement("status");
  if (status.textContent !== text) status.textContent = text;
}

/**
 * Replaces invisible characters by symbols.
 * @param {string} text
 */
export function formatVisibly(text) {
  if (text === " ") return "␣";
  return text.replaceAll("\n", "↵").replaceAll("\t", "⇥");
}

/** @param {number} probability */
export function formatPercent(probability) {
  return probability < 0.005 ? "<1%" : `${Math.round(100 * probability)}%`;
}

/**
 * Returns the part of `text` between two UTF-16 offsets, without a split surrogate pair.
 * @param {string} text
 * @param {number} start
 * @param {number} [end]
 */
export function sliceWellFormed(text, start, end) {
  return text.slice(Math.max(0, start), end).toWellFormed();
}
