// Adapts the page to the model, and connects the controls to their actions.

import { checkHealth, fetchModel, serverEvents } from "./api.js";
import { drawCurve } from "./curve.js";
import { createElement, getButton, getElement, getInput } from "./dom.js";
import { Editor } from "./editor.js";
import { clearErrors, showError } from "./errors.js";
import { continueText, generateItems } from "./generation.js";
import { Highlighter } from "./highlighter.js";
import { ItemLists } from "./items.js";
import { listControls, restoreSettings, saveSettings } from "./settings.js";
import { Suggestions } from "./suggestions.js";

/** A visible page asks this often whether the server has restarted. */
const HEALTH_INTERVAL_MS = 2000;

let model = await fetchModel().catch((error) => {
  showError(error);
  throw error;
});
const editor = new Editor();
const highlighter = new Highlighter(editor);
const suggestions = new Suggestions(editor);
const itemLists = new ItemLists();

/**
 * Cancels the generation in progress, if there is one.
 * @type {AbortController | null}
 */
let generation = null;

const isListModel = () => model.mode === "lines";

function showModel() {
  const isList = isListModel();
  const facts = [model.name, `${model.parameters.toLocaleString("en")} parameters`];
  const loss = model.training?.val_loss;
  if (typeof loss === "number") facts.push(`validation loss ${loss.toFixed(3)}`);
  getElement("summary").replaceChildren(...facts.map((fact) => createElement("span", fact)));
  drawCurve(model.training?.curve);

  document.body.classList.toggle("list", isList);
  editor.textarea.placeholder = isList ? "Begin an item, or leave this empty" : "Begin a text…";
  getElement("length-field").hidden = isList;
  getElement("count-field").hidden = !isList;
  getElement("retry").hidden = isList;
  getElement("pattern-hint").textContent = isList
    ? "A pattern must match the whole item: .*a for items that end in a."
    : "A pattern must match the whole continuation, and sets its length.";

  restoreSettings(model);
  highlighter.maxLength = model.max_scored_chars;
  itemLists.separator = model.item_separator;
  // Running text is no prompt for a list, so each mode has its own saved text.
  editor.load(`prompt-${model.mode}`);
  highlighter.reset();
  suggestions.refresh(model);
  updateControls();
}

function updateControls() {
  const [action, shortcut] = isListModel()
    ? ["Draw items", "Enter draws"]
    : ["Continue", "Ctrl+Enter continues"];
  getButton("generate").textContent = generation ? "Stop" : action;
  getElement("shortcut").textContent = generation ? "Esc stops" : shortcut;
  getButton("retry").disabled = generation !== null || editor.continuationStart === null;
  getButton("undo").disabled = !editor.canUndo;
  getInput("max_tokens").disabled = getInput("match").value !== "";
  getElement("temperature-value").textContent = getInput("temperature").valueAsNumber.toFixed(2);
}

/** @param {number} start The offset at which a continuation replaces the text. */
async function generate(start = editor.text.length) {
  if (generation) return;
  clearErrors("prompt", ...[...listControls()].map((control) => control.id));
  generation = new AbortController();
  const { signal } = generation;
  suggestions.invalidate();
  updateControls();
  const job = isListModel()
    ? generateItems(itemLists, editor.text.toWellFormed(), signal)
    : continueText(editor, start, signal);
  await job.catch((error) => {
    showError(error);
    // On a narrow screen, the settings are below the text.
    document.querySelector(".error")?.scrollIntoView({ block: "nearest" });
  });
  generation = null;
  updateControls();
  suggestions.refresh(model);
}

function toggleGeneration() {
  if (generation) generation.abort();
  else generate();
}

/** @param {KeyboardEvent} event */
function handleKeyDown(event) {
  if (event.isComposing) return;
  const hasModifier = (event.ctrlKey || event.metaKey) && !event.altKey;
  const isInField = event.target instanceof HTMLInputElement;
  const isInSettings = isInField && event.target.form !== null;
  const isInItemPrompt = event.target === editor.textarea && isListModel() && !event.shiftKey;
  // The key code serves layouts without Latin letters.
  const letter = /^[a-z]$/i.test(event.key) ? event.key : event.code.replace("Key", "");
  const shortcut = hasModifier && !isInField ? letter.toLowerCase() : "";

  if (event.key === "Escape") generation?.abort();
  else if (event.key === "Enter" && hasModifier) toggleGeneration();
  else if (event.key === "Enter" && (isInSettings || isInItemPrompt)) generate();
  else if (shortcut === "z" && !event.shiftKey) editor.undo();
  else if (shortcut === "z" || shortcut === "y") editor.redo();
  else return;
  event.preventDefault();
}

/** @param {string} id */
function handleSettingChange(id) {
  saveSettings();
  clearErrors(id, ...(id === "colour" ? ["layer", "unit"] : []));
  updateControls();
  if (id === "label" && !generation) suggestions.refresh(model);
  if (["label", "colour", "layer", "unit"].includes(id)) highlighter.update();
}

editor.addEventListener("edit", () => {
  generation?.abort();
  clearErrors("prompt");
  suggestions.refresh(model);
});
editor.addEventListener("change", () => {
  highlighter.update();
  updateControls();
});
getButton("generate").addEventListener("click", toggleGeneration);
getButton("retry").addEventListener("click", () => {
  // This button is about to be disabled, which would drop the keyboard focus.
  getButton("generate").focus();
  generate(editor.continuationStart ?? undefined);
});
getButton("undo").addEventListener("click", () => editor.undo());
for (const control of listControls()) {
  control.addEventListener("input", () => handleSettingChange(control.id));
}
document.addEventListener("keydown", handleKeyDown);

serverEvents.addEventListener("restart", async () => {
  generation?.abort();
  clearErrors();
  model = (await fetchModel().catch(showError)) ?? model;
  showModel();
});
setInterval(() => {
  // An action reports an unreachable server when it fails.
  if (!document.hidden) checkHealth().catch(() => {});
}, HEALTH_INTERVAL_MS);

showModel();
