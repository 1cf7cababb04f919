// Persists the user's work across reloads and navigation.

/**
 * Runs `action` on the storage area `name`, which the browser may have disabled or filled.
 * @template T
 * @param {"sessionStorage" | "localStorage"} name
 * @param {(storage: Storage) => T} action
 */
function tryStorage(name, action) {
  try {
    return action(window[name]);
  } catch {
    return undefined;
  }
}

/**
 * Returns the value that all tabs share, or undefined.
 * @param {string} key
 * @returns {unknown}
 */
export function loadShared(key) {
  return tryStorage("localStorage", (storage) => JSON.parse(storage.getItem(key) ?? ""));
}

/**
 * @param {string} key
 * @param {unknown} value
 */
export function saveShared(key, value) {
  tryStorage("localStorage", (storage) => storage.setItem(key, JSON.stringify(value)));
}

/**
 * Returns this tab's value or, in a new tab, the value that any tab saved last.
 * @param {string} key
 * @returns {unknown}
 */
export function loadForTab(key) {
  const value = tryStorage("sessionStorage", (storage) => JSON.parse(storage.getItem(key) ?? ""));
  return value ?? loadShared(key);
}

/**
 * @param {string} key
 * @param {unknown} value
 */
export function saveForTab(key, value) {
  tryStorage("sessionStorage", (storage) => storage.setItem(key, JSON.stringify(value)));
  saveShared(key, value);
}
