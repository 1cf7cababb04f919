// Shows an error next to its field, with the page's labels in place of the API's field names.
// A control's id is the name of its API field.

import { ApiError } from "./api.js";
import { createElement, getElement } from "./dom.js";

/**
 * The visible errors, each with the ids of the controls that can correct it.
 * @type {Map<HTMLElement, string[]>}
 */
const visibleErrors = new Map();

/** @param {string} field */
function findLabel(field) {
  return document.querySelector(`label[for="${CSS.escape(field)}"]`);
}

/** @param {string} message */
function translateMessage(message) {
  const translated = message
    // A syntax error quotes the pattern, which the page has prefixed with the whole text.
    .replace(/: regex parse error:.*\nerror: /s, ": ")
    .replace(/`(\w+)`/g, (quoted, field) => findLabel(field)?.textContent ?? quoted);
  const sentence = translated.charAt(0).toUpperCase() + translated.slice(1);
  return /[.?]$/.test(sentence) ? sentence : `${sentence}.`;
}

/** @param {HTMLElement} element */
function removeError(element) {
  const control = document.querySelector(`[aria-describedby="${element.id}"]`);
  control?.removeAttribute("aria-invalid");
  control?.removeAttribute("aria-describedby");
  element.remove();
  visibleErrors.delete(element);
}

/**
 * Shows `error`, unless it only reports a cancellation.
 * @param {Error} error
 */
export function showError(error) {
  if (error.name === "AbortError") return;
  const field = (error instanceof ApiError && error.field) || "";
  const control = findLabel(field) && getElement(field);
  const isControlVisible = control?.checkVisibility();
  const element = createElement("p", translateMessage(error.message));
  element.id = `${isControlVisible ? field : "general"}-error`;
  element.className = "error";
  element.role = "alert";

  const previous = document.getElementById(element.id);
  if (previous) removeError(previous);
  if (control && isControlVisible) {
    control.setAttribute("aria-invalid", "true");
    control.setAttribute("aria-describedby", element.id);
    control.closest(".fields")?.after(element);
  } else {
    getElement("actions").after(element);
  }
  const namedFields = [...error.message.matchAll(/`(\w+)`/g)].map((match) => match[1]);
  const mentionsPrompt = /\bprompt\b/.test(error.message);
  visibleErrors.set(element, mentionsPrompt ? [...namedFields, "prompt"] : namedFields);
}

/**
 * Removes the errors that name any of `fields`, and those that name no field.
 * @param {...string} fields
 */
export function clearErrors(...fields) {
  for (const [element, namedFields] of visibleErrors) {
    const isCorrected = namedFields.some((field) => fields.includes(field));
    if (isCorrected || namedFields.length === 0) removeError(element);
  }
}
