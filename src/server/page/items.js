// The current batch of a list model and the starred items, which can be copied and downloaded.

import { createElement, getButton, getElement, setStatus } from "./dom.js";
import { showError } from "./errors.js";
import { loadForTab, loadShared, saveForTab, saveShared } from "./storage.js";

/** @typedef {{text: string, label?: string}} Item */
/** @typedef {"batch" | "starred"} ListName */

/** @type {ListName[]} */
const LIST_NAMES = ["batch", "starred"];

/**
 * @param {unknown} saved
 * @returns {Item[]}
 */
function parseItems(saved) {
  return Array.isArray(saved) ? saved.filter((item) => typeof item?.text === "string") : [];
}

/** @param {string} text */
async function copyText(text) {
  // The Clipboard API exists only in secure contexts, which excludes a server's LAN address.
  if (!navigator.clipboard) throw new Error("Select the items and press Ctrl+C, or download them");
  await navigator.clipboard.writeText(text);
  setStatus("Copied");
}

/**
 * @param {string} fileName
 * @param {string} text
 */
function downloadText(fileName, text) {
  const link = createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/plain" }));
  link.download = fileName;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href));
}

/**
 * @param {string} className
 * @param {string} label
 * @param {() => void} handleClick
 */
function createIconButton(className, label, handleClick) {
  const button = createElement("button");
  button.className = className;
  button.ariaLabel = label;
  button.title = label;
  button.addEventListener("click", handleClick);
  return button;
}

export class ItemLists {
  /** The text between two exported items, as `charrnn generate` prints it. */
  separator = "\n";

  /** @type {Record<ListName, Item[]>} */
  #lists = { batch: parseItems(loadForTab("batch")), starred: parseItems(loadShared("starred")) };
  /** @type {WeakMap<Item, HTMLElement>} */
  #elements = new WeakMap();

  constructor() {
    for (const name of LIST_NAMES) {
      const formatList = () => this.#joinTexts(this.#lists[name].map((item) => item.text));
      getButton(`${name}-copy`).addEventListener("click", () => {
        copyText(formatList()).catch(showError);
      });
      getButton(`${name}-download`).addEventListener("click", () => {
        downloadText(`${name}.txt`, `${formatList()}\n`);
      });
    }
    document.addEventListener("copy", (event) => this.#handleCopy(event));
    // Another tab has changed the starred items.
    window.addEventListener("storage", (event) => {
      if (event.key !== "starred") return;
      this.#lists.starred = parseItems(loadShared("starred"));
      this.#render();
    });
    this.#render();
  }

  /** @param {Item[]} items */
  setBatch(items) {
    this.#lists.batch = items;
    saveForTab("batch", items);
    this.#render();
  }

  /** @param {string[]} texts */
  #joinTexts(texts) {
    return texts.join(this.separator);
  }

  /**
   * Copies whole items as plain text, unless the selection lies within the text of one.
   * @param {ClipboardEvent} event
   */
  #handleCopy(event) {
    const selection = getSelection();
    if (!selection || event.target instanceof HTMLTextAreaElement) return;
    const elements = [...document.querySelectorAll(".item-text")];
    const selected = elements.filter((element) => selection.containsNode(element, true));
    const ends = [selection.anchorNode, selection.focusNode];
    if (selected.length === 0 || ends.every((node) => selected[0].contains(node))) return;
    const text = this.#joinTexts(selected.map((element) => element.textContent));
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  }

  /** @param {Item} item */
  #toggleStar(item) {
    const { starred } = this.#lists;
    const others = starred.filter(({ text }) => text !== item.text);
    this.#lists.starred = others.length < starred.length ? others : [...starred, { ...item }];
    saveShared("starred", this.#lists.starred);
    this.#render();
  }

  /** @param {Item} item */
  #createItemElement(item) {
    const text = createElement("span", item.text);
    text.className = "item-text";
    // The label and the icons are generated content, so a selection never includes them.
    const label = createElement("small");
    label.dataset.label = item.label ?? "";
    const copy = createIconButton("copy", "Copy", () => copyText(item.text).catch(showError));
    const star = createIconButton("star", "Star", () => this.#toggleStar(item));
    return createElement("li", text, label, copy, star);
  }

  #render() {
    const starredTexts = new Set(this.#lists.starred.map((item) => item.text));
    for (const name of LIST_NAMES) {
      const elements = this.#lists[name].map((item) => {
        const element = this.#elements.get(item) ?? this.#createItemElement(item);
        this.#elements.set(item, element);
        const isStarred = String(starredTexts.has(item.text));
        element.querySelector(".star")?.setAttribute("aria-pressed", isStarred);
        return element;
      });
      // Elements that stay are not moved, which would drop the focus and the selection.
      const list = getElement(`${name}-items`);
      const keptElements = new Set(elements);
      for (const child of list.querySelectorAll("li")) if (!keptElements.has(child)) child.remove();
      list.append(...elements.filter((element) => !element.isConnected));
      getElement(name).hidden = elements.length === 0;
    }
  }
}
