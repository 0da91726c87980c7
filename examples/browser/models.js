// What the pages that run a whole model share: opening the GPU, the model and its tokeniser, and showing errors.
import {Tokenizer} from "./tokenizers.js";

export const element = (id) => document.getElementById(id);

export function showError(error) {
  Object.assign(element("status"), {textContent: error.message, className: "failed"});
}

async function fetchJson(file) {
  const response = await fetch(file);
  if (!response.ok) throw new Error(`${file} cannot be fetched: ${response.status}`);
  return response.json();
}

/** Loads a bundle's module onto the GPU, with a progress bar, and the tokeniser beside it. */
export async function open({load, features}) {
  const adapter = await navigator.gpu?.requestAdapter();
  if (!adapter) throw new Error("This browser has no WebGPU.");
  const device = await adapter.requestDevice({requiredFeatures: features.filter((name) => adapter.features.has(name))});
  const onProgress = ({loaded, total}) => Object.assign(element("progress"), {max: total, value: loaded});
  const [model, vocabulary] = await Promise.all([load(device, {onProgress}), fetchJson("tokenizer.json")]);
  element("progress").hidden = true;
  element("status").textContent = `Running on ${adapter.info.vendor} ${adapter.info.architecture}`;
  return {model, tokenizer: new Tokenizer(vocabulary, {})};
}
