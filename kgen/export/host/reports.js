// What shaders report in the flag's buffer: the first fault, and the lines of kg.debug_print.

// The layout, in words, as kgen/ir/reports.py gives it. A base of DETAILED or more asks the shaders for records.
const DETAILED = 2 ** 30, MOST_PRINTS = 1024, RECORD_WORDS = 32;
const PRINT_COUNT = 1, FIRST_FAULT = 2, FIRST_PRINT = FIRST_FAULT + RECORD_WORDS;
const HEAD_BYTES = 4 * FIRST_PRINT;

/** The room that shaders with these faults need. */
function flagBytes(faults) {
  return HEAD_BYTES + (faults.some(({error}) => error === "print") ? 4 * MOST_PRINTS * RECORD_WORDS : 0);
}

/** An f32 in the fewest digits that tell it from its neighbours. */
function shortest(number) {
  let digits = 1;
  while (digits < 9 && Math.fround(number.toPrecision(digits)) !== number) digits++;
  const text = String(Number(number.toPrecision(digits)));
  return /^-?\d+$/.test(text) ? `${text}.0` : text;
}

/** A word of a record, as text. Of Python's formats, only the number of decimals is kept. */
function spellWord(word, type, format) {
  if (type === "bool") return word ? "True" : "False";
  const [number] = new ARRAYS[type](Uint32Array.of(word).buffer), [, decimals] = /\.(\d+)f$/.exec(format) ?? [];
  return decimals ? number.toFixed(decimals) : type === "f32" ? shortest(number) : String(number);
}

/** The text of the record that starts at a word, the position that it names, and that position as text. */
function readRecord({template, types, axes}, words, first) {
  const values = words.subarray(first + 1), position = axes.map((_, n) => values[types.length + n] | 0);
  const spell = (brace, n, format = "") => (n === undefined ? brace[0] : spellWord(values[n], types[n], format));
  const text = template.replace(/\{\{|\}\}|\{(\d+)([^}]*)\}/g, spell);
  return {text, position, place: axes.map((axis, n) => `${axis}=${position[n]}`).join(", ")};
}

/** Logs the printed lines, by statement and then by position. */
function showPrints(faults, words) {
  const count = words[PRINT_COUNT], lines = Array.from({length: Math.min(count, MOST_PRINTS)}, (_, n) => {
    const first = FIRST_PRINT + n * RECORD_WORDS;
    const {text, position, place} = readRecord(faults[words[first] - DETAILED].record, words, first);
    return {key: [words[first], ...position], text: place ? `[${place}] ${text}` : text};
  });
  lines.sort((a, b) => a.key.map((part, n) => part - b.key[n]).find(Boolean) ?? 0);
  const texts = lines.map(({text}) => text);
  if (count > MOST_PRINTS) texts.push(`... and ${count - MOST_PRINTS} more`);
  if (count) console.log(texts.join("\n"));
}

/** Logs what the content of a flag's buffer has printed, and then throws its fault, if it has one. */
function report(faults, content) {
  const words = new Uint32Array(content);
  showPrints(faults, words);
  const fault = faults[(words[FIRST_FAULT] || words[0]) - DETAILED];
  if (!fault) return;
  if (!fault.record || !words[FIRST_FAULT]) throw failure(fault, fault.message);
  const {text, place} = readRecord(fault.record, words, FIRST_FAULT);
  throw failure(fault, place ? `${text}, at ${place}` : text);
}
