"""Continues a text with GPT-2."""

import argparse
import itertools
import sys
import time

from tokenizers.decoders import DecodeStream

import kgen as kg
from examples.gpt2 import checkpoint
from examples.gpt2.model import PRECISIONS


def run(options: argparse.Namespace) -> None:
    with kg.device(options.device):
        model, tokenizer = checkpoint.load(checkpoint.locate(options.model), options.precision)
    prompt = tokenizer.encode(options.prompt).ids
    tokens = model.generate(prompt, options.temperature, options.seed)
    # One character may take several tokens.
    text, times = DecodeStream(skip_special_tokens=False), []
    print(*(text.step(tokenizer, token) or "" for token in prompt), sep="", end="", flush=True)
    for token in itertools.islice(tokens, options.tokens):
        print(text.step(tokenizer, token) or "", end="", flush=True)
        times.append(time.perf_counter())
    print()
    # The first two wait for the compiler.
    if len(times) > 2:
        rate = (len(times) - 2) / (times[-1] - times[1])
        print(f"{rate:.1f} tokens a second in {options.precision} on {model.device.name}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.gpt2", description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--precision", choices=PRECISIONS, default="f16")
    parser.add_argument("--tokens", type=int, default=40, help="the most to add")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 takes the likeliest token each time")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args(arguments)
    if options.tokens < 0:
        parser.error("--tokens must be 0 or more")
    try:
        run(options)
    except (kg.Error, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
