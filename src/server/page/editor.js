// The text area, with its own undo history: browsers do not record text that a script inserts.

import { getElement, getElementOfType } from "./dom.js";
import { loadForTab, saveForTab } from "./storage.js";

const MAX_UNDO_STEPS = 200;
/** The view follows inserted text if it is within this distance of the end. */
const SCROLL_TOLERANCE_PX = 4;

/**
 * @typedef {object} Snapshot
 * @property {string} text
 * @property {number} selectionStart
 * @property {number} selectionEnd
 * @property {number | null} continuationStart
 */

/**
 * Dispatches "edit" when the user changes the text, directly or not, and then "change" for every
 * change, generated text included.
 */
export class Editor extends EventTarget {
  /**
   * If the text ends with a generated continuation, its offset.
   * @type {number | null}
   */
  continuationStart = null;

  textarea = getElementOfType("prompt", HTMLTextAreaElement);
  #viewport = getElement("sheet");
  #storageKey = "";
  /** @type {Snapshot[]} */
  #undoStack = [];
  /** @type {Snapshot[]} */
  #redoStack = [];
  /** An edit of this type at this offset extends the current undo step. */
  #openStep = { inputType: "", offset: 0 };

  constructor() {
    super();
    this.textarea.addEventListener("beforeinput", (event) => this.#handleBeforeInput(event));
    this.textarea.addEventListener("input", () => {
      this.#openStep.offset = this.textarea.selectionEnd;
      this.continuationStart = null;
      this.#notifyEdit();
    });
  }

  get text() {
    return this.textarea.value;
  }

  get canUndo() {
    return this.#undoStack.length > 0;
  }

  /**
   * Switches to the text that is saved under `storageKey`.
   * @param {string} storageKey
   */
  load(storageKey) {
    if (storageKey === this.#storageKey) return;
    const isFirstLoad = this.#storageKey === "";
    this.#storageKey = storageKey;
    this.#undoStack = [];
    this.#redoStack = [];
    const saved = Object(loadForTab(storageKey));
    // Anything typed while the page was loading follows the saved text.
    const typedText = isFirstLoad ? this.text : "";
    const text = (typeof saved.text === "string" ? saved.text : "") + typedText;
    const hasContinuation = Number.isInteger(saved.continuationStart) && typedText === "";
    this.#restore({
      text,
      selectionStart: text.length,
      selectionEnd: text.length,
      continuationStart: hasContinuation ? saved.continuationStart : null,
    });
    this.#scrollToEnd();
  }

  undo() {
    this.#moveInHistory(this.#undoStack, this.#redoStack);
  }

  redo() {
    this.#moveInHistory(this.#redoStack, this.#undoStack);
  }

  /**
   * Appends a suggestion as one undo step, and puts the caret after it.
   * @param {string} addition
   */
  appendSuggestion(addition) {
    this.#beginUndoStep();
    this.textarea.setRangeText(addition, this.text.length, this.text.length, "end");
    this.continuationStart = null;
    this.#notifyEdit();
    this.textarea.focus({ preventScroll: true });
    this.#scrollToEnd();
  }

  /**
   * Starts one undo step that replaces the text from `start` on with a continuation.
   * @param {number} start
   */
  beginContinuation(start) {
    this.#beginUndoStep();
    this.textarea.setRangeText("", start, this.text.length, "preserve");
    this.continuationStart = start;
    this.#notifyChange();
    this.#scrollToEnd();
  }

  /**
   * Appends generated text. The caret and the view follow it only if they are at the end.
   * @param {string} addition
   */
  extendContinuation(addition) {
    const { scrollTop, scrollHeight, clientHeight } = this.#viewport;
    const isViewAtEnd = scrollTop + clientHeight >= scrollHeight - SCROLL_TOLERANCE_PX;
    const end = this.text.length;
    const selectionMode = this.textarea.selectionStart === end ? "end" : "preserve";
    this.textarea.setRangeText(addition, end, end, selectionMode);
    this.#notifyChange();
    if (isViewAtEnd) this.#scrollToEnd();
  }

  /** @param {InputEvent} event */
  #handleBeforeInput(event) {
    const { inputType } = event;
    if (inputType.startsWith("history")) {
      event.preventDefault();
      if (inputType === "historyUndo") this.undo();
      else this.redo();
      return;
    }
    // Consecutive typing within a word, or consecutive deletion, is one step.
    const { selectionStart, selectionEnd } = this.textarea;
    const isAdjacent = selectionStart === selectionEnd && selectionEnd === this.#openStep.offset;
    const isKeystroke = /^(insertText|deleteContent)/.test(inputType) && event.data !== " ";
    const canMerge = inputType === "insertCompositionText" || (isAdjacent && isKeystroke);
    if (!(canMerge && inputType === this.#openStep.inputType)) this.#beginUndoStep();
    this.#openStep.inputType = inputType;
  }

  #beginUndoStep() {
    this.#undoStack = [...this.#undoStack.slice(1 - MAX_UNDO_STEPS), this.#takeSnapshot()];
    this.#redoStack = [];
    this.#openStep.inputType = "";
  }

  /**
   * @param {Snapshot[]} source
   * @param {Snapshot[]} destination
   */
  #moveInHistory(source, destination) {
    const snapshot = source.pop();
    if (!snapshot) return;
    destination.push(this.#takeSnapshot());
    this.#restore(snapshot);
  }

  /** @returns {Snapshot} */
  #takeSnapshot() {
    const { value: text, selectionStart, selectionEnd } = this.textarea;
    return { text, selectionStart, selectionEnd, continuationStart: this.continuationStart };
  }

  /** @param {Snapshot} snapshot */
  #restore(snapshot) {
    this.textarea.value = snapshot.text;
    this.textarea.setSelectionRange(snapshot.selectionStart, snapshot.selectionEnd);
    this.continuationStart = snapshot.continuationStart;
    this.#openStep.inputType = "";
    this.#notifyEdit();
  }

  #scrollToEnd() {
    this.#viewport.scrollTop = this.#viewport.scrollHeight;
  }

  #notifyEdit() {
    this.dispatchEvent(new Event("edit"));
    this.#notifyChange();
  }

  #notifyChange() {
    if (this.#storageKey !== "") saveForTab(this.#storageKey, this.#takeSnapshot());
    this.dispatchEvent(new Event("change"));
  }
}
