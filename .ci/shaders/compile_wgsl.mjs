// Usage: node compile_wgsl.mjs DAWN_MODULE FILE...
// Compiles each WGSL file with Tint, through Dawn's null backend. Exits with 1 on any error.

import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

/**
 * The parts of the WebGPU API that this script uses.
 * @typedef {object} Device
 * @property {(descriptor: { code: string }) => object} createShaderModule
 * @property {(filter: string) => void} pushErrorScope
 * @property {() => Promise<{ message: string } | null>} popErrorScope
 */

/**
 * Returns the text of Tint's errors for `source`, or `undefined` if it compiles.
 * @param {Device} device
 * @param {string} source
 * @returns {Promise<string | undefined>}
 */
async function compileShader(device, source) {
  device.pushErrorScope("validation");
  // Tint requires this directive, and naga rejects it.
  device.createShaderModule({ code: `enable subgroups; ${source}` });
  return (await device.popErrorScope())?.message;
}

const [dawnModule, ...paths] = process.argv.slice(2);
const { create } = await import(pathToFileURL(dawnModule).href);
const gpu = create(["backend=null", "enable-dawn-features=allow_unsafe_apis"]);
const adapter = await gpu.requestAdapter();
/** @type {Device} */
const device = await adapter.requestDevice({ requiredFeatures: ["shader-f16", "subgroups"] });

const pathsBySource = new Map(paths.map((path) => [readFileSync(path, "utf8"), path]));
let errorCount = 0;
for (const [source, path] of pathsBySource) {
  const error = await compileShader(device, source);
  if (error !== undefined) {
    console.error(`${path}: ${error}`);
    errorCount += 1;
  }
}
console.log(`Tint: ${pathsBySource.size} shaders, ${errorCount} failed`);
// Dawn keeps the event loop alive while `gpu` is reachable.
process.exit(errorCount === 0 ? 0 : 1);
