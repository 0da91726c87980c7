import * as bundle from "./gpt2.js";
import {element, open, showError} from "./models.js";
import settings from "./settings.json" with {type: "json"};

let isWriting = false;

/** A draw from the softmax of the logits: the largest of them under Gumbel noise. At 0, it is the likeliest token. */
function sample(logits, temperature) {
  let best = 0, highest = -Infinity;
  logits.forEach((logit, token) => {
    const score = temperature ? logit - temperature * Math.log(-Math.log(Math.random())) : logit;
    if (score > highest) [best, highest] = [token, score];
  });
  return best;
}

async function write({model, tokenizer}) {
  const prompt = element("prompt").value, temperature = Number(element("temperature").value);
  let tokens = prompt ? tokenizer.encode(prompt).ids : [settings.end_token], position = 0, start;
  if (tokens.length >= settings.context) {
    element("timing").textContent = `The text has ${tokens.length} tokens, and must have fewer than ${settings.context}.`;
    return;
  }
  const written = [], most = Math.min(Number(element("count").value), settings.context - tokens.length);
  element("given").textContent = prompt;
  element("written").textContent = "";
  // The keys and values of earlier tokens are the model's state, so each call after the first takes one token.
  model.reset();
  while (isWriting && written.length < most) {
    const [logits] = await model.run({tokens: {data: Int32Array.from(tokens), shape: [tokens.length]}, position});
    position += tokens.length;
    tokens = [sample(logits.data, temperature)];
    if (tokens[0] === settings.end_token) break;
    written.push(tokens[0]);
    start ??= performance.now();
    // A character may span several tokens, so the whole is decoded each time.
    element("written").textContent = tokenizer.decode(written, {clean_up_tokenization_spaces: false});
  }
  const each = Math.round((performance.now() - start) / (written.length - 1));
  element("timing").textContent = `${written.length} tokens${written.length > 1 ? `, ${each} ms each` : ""}.`;
}

try {
  const opened = await open(bundle), button = element("write");
  button.disabled = false;
  button.addEventListener("click", async () => {
    if (isWriting) {
      // The loop ends after the token that is under way, and only then may another start.
      isWriting = false;
      button.disabled = true;
      return;
    }
    isWriting = true;
    button.textContent = "Stop";
    await write(opened).catch(showError);
    isWriting = false;
    Object.assign(button, {textContent: "Continue it", disabled: false});
  });
} catch (error) {
  showError(error);
}
