// Reads, saves and restores the controls. The server validates their values.

import { getElement, getInput, getSelect } from "./dom.js";
import { loadForTab, saveForTab } from "./storage.js";

const STORAGE_KEY = "settings";

/** @returns {NodeListOf<HTMLInputElement | HTMLSelectElement>} */
export function listControls() {
  return document.querySelectorAll("input, select");
}

/**
 * Returns a field's number, undefined if it is empty, or else its text for the server to reject.
 * @param {string} id
 */
export function readNumber(id) {
  const text = getInput(id).value.trim();
  if (text === "") return undefined;
  return Number.isFinite(Number(text)) ? Number(text) : text;
}

export const readLabel = () => getSelect("label").value || undefined;

/** Returns the request fields that running text and lists share. */
export function readSamplingSettings() {
  return {
    temperature: readNumber("temperature"),
    top_k: readNumber("top_k"),
    top_p: readNumber("top_p"),
    min_p: readNumber("min_p"),
    // As a number, a seed above 2^53 would be rounded.
    seed: getInput("seed").value.trim() || undefined,
    label: readLabel(),
    match: getInput("match").value || undefined,
  };
}

/** @param {HTMLInputElement | HTMLSelectElement} control */
function getDefaultValue(control) {
  return control instanceof HTMLInputElement ? control.defaultValue : control.options[0].value;
}

/** Saves the values that differ from the defaults, since some defaults depend on the model. */
export function saveSettings() {
  const changed = [...listControls()].filter((it) => it.value !== getDefaultValue(it));
  saveForTab(STORAGE_KEY, Object.fromEntries(changed.map(({ id, value }) => [id, value])));
}

/**
 * Sets the model's labels and defaults, and restores the saved values that the controls accept.
 * @param {import("./api.js").ModelDescription} model
 */
export function restoreSettings(model) {
  const options = model.labels.map((name) => new Option(name, name));
  getSelect("label").replaceChildren(new Option("any", ""), ...options);
  getElement("label-field").hidden = options.length === 0;
  getInput("temperature").defaultValue = String(Number(model.temperature.toFixed(2)));
  getInput("layer").max = String(model.shape.layers - 1);
  getInput("layer").defaultValue = getInput("layer").max;
  getInput("unit").max = String(model.shape.hidden - 1);

  const saved = Object(loadForTab(STORAGE_KEY));
  for (const control of listControls()) {
    control.value = saved[control.id] ?? getDefaultValue(control);
    if (control instanceof HTMLSelectElement && control.selectedIndex < 0) control.selectedIndex = 0;
  }
}
