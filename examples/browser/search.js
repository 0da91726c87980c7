import * as bundle from "./embed.js";
import {element, open, showError} from "./models.js";

// MiniLM was trained on texts of up to this many tokens.
const MOST_TOKENS = 256;
const BATCH = 16, SHOWN = 5;

/** The unit vector of each passage that has been seen, by its text. */
const vectors = new Map();

/** A text's tokens. A long one loses its end, but keeps the token that closes it. */
function tokensOf(tokenizer, text) {
  const {ids} = tokenizer.encode(text);
  return ids.length > MOST_TOKENS ? [...ids.slice(0, MOST_TOKENS - 1), ids.at(-1)] : ids;
}

async function embed({model, tokenizer}, texts) {
  const rows = texts.map((text) => tokensOf(tokenizer, text));
  const length = Math.max(...rows.map((row) => row.length)), shape = [rows.length, length];
  const ids = new Int32Array(rows.length * length), mask = new Int32Array(ids.length);
  rows.forEach((row, n) => {
    ids.set(row, n * length);
    mask.fill(1, n * length, n * length + row.length);
  });
  const [{data}] = await model.run({input_ids: {data: ids, shape}, attention_mask: {data: mask, shape}});
  const width = data.length / texts.length;
  return texts.map((_, n) => data.subarray(n * width, (n + 1) * width));
}

function row({text, score}) {
  const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const item = make("li"), texts = [score.toFixed(2), text].map((textContent) => make("span", {textContent}));
  item.append(make("meter", {value: score}), ...texts);
  return item;
}

async function search(opened) {
  const query = element("query").value.trim();
  const passages = [...new Set(element("passages").value.split("\n").map((line) => line.trim()).filter(Boolean))];
  const unseen = passages.filter((text) => !vectors.has(text));
  for (let first = 0; first < unseen.length; first += BATCH) {
    const texts = unseen.slice(first, first + BATCH);
    (await embed(opened, texts)).forEach((vector, n) => vectors.set(texts[n], vector));
  }
  if (!query) return element("results").replaceChildren();
  const start = performance.now(), [wanted] = await embed(opened, [query]);
  const cosine = (text) => vectors.get(text).reduce((sum, value, n) => sum + value * wanted[n], 0);
  const ranked = passages.map((text) => ({text, score: cosine(text)})).sort((a, b) => b.score - a.score);
  element("results").replaceChildren(...ranked.slice(0, SHOWN).map(row));
  element("timing").textContent = `“${query}” took ${Math.round(performance.now() - start)} ms.`;
}

try {
  const opened = await open(bundle);
  // One search runs at a time. Typing meanwhile asks for just one more.
  let running = Promise.resolve(), isWaiting = false;
  const again = () => {
    if (isWaiting) return;
    isWaiting = true;
    running = running.then(() => {
      isWaiting = false;
      return search(opened);
    }).catch(showError);
  };
  for (const id of ["query", "passages"]) element(id).addEventListener("input", again);
  again();
} catch (error) {
  showError(error);
}
