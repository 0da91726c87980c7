"""Trains a small transformer to predict the next character of a text. Needs the extra "examples".

    python examples/transformer.py [FILE]       the default text is this file

Its feed-forward block is a kernel of our own, `swiglu`. The compiler derives that kernel's gradient.
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
from tqdm import trange

import kgen as kg
from kgen import nn, ops, optim


@kg.kernel
def swiglu(x, sharpness):
    """Gates one half of the last dimension by the other, with a learned sharpness for each channel."""
    *rows, c = *kg.axes(x.ndim - 1), kg.arange(sharpness.shape[0])
    gate, value = x[*rows, c], x[*rows, c + sharpness.shape[0]]
    return (gate * kg.sigmoid(sharpness[c] * gate) * value).order(*rows, c)


class Block(nn.Module):
    """Causal attention and a gated feed-forward layer, each after a norm and added to its input."""

    def __init__(self, width, heads, dropout):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(width), nn.MultiheadAttention(width, heads, batch_first=True)
        self.norm2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(2 * width, width)
        self.sharpness = kg.asarray(np.ones(2 * width, np.float32), requires_grad=True)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        normed = self.norm1(x)
        x = x + self.dropout(self.attention(normed, normed, normed, need_weights=False, is_causal=True)[0])
        return x + self.dropout(self.down(swiglu(self.up(self.norm2(x)), self.sharpness)))


class Transformer(nn.Module):
    """Maps tokens `[batch, length]` to the logits of the token that follows each."""

    def __init__(self, symbols, length, width, heads, layers, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(symbols, width)
        self.positions = nn.PositionalEncoding(width, 0.0, length, batch_first=True)
        self.blocks = nn.Sequential(*[Block(width, heads, dropout) for _ in range(layers)])
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, symbols)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.positions(self.embedding(tokens)))))

    def loss(self, tokens, following):
        logits = self(tokens)
        return ops.cross_entropy(logits.reshape(-1, logits.shape[-1]), following.ravel())


def train(model, tokens, options):
    """Returns the first and the last loss."""
    optimizer, rng = optim.AdamW(model.parameters(), betas=(0.9, 0.95)), np.random.default_rng(options.seed)

    @kg.capture
    def step(inputs, following):
        optimizer.zero_grad()
        loss = model.loss(inputs, following)
        loss.backward()
        optimizer.step()
        return loss.detach()

    seen = []
    for n in (bar := trange(options.steps, unit="step")):
        optimizer.param_groups[0]["lr"] = options.lr * min((n + 1) / 10, 1 - n / options.steps)
        starts = rng.integers(len(tokens) - options.length, size=(options.batch_size, 1))
        places = starts + np.arange(options.length)
        loss = step(kg.asarray(tokens[places]), kg.asarray(tokens[places + 1]))
        if n % 50 == 0 or n == options.steps - 1:
            seen.append(loss.item())
            bar.set_postfix(loss=f"{seen[-1]:.3f}")
    return seen[0], seen[-1]


@kg.no_grad()
def continued(model, start, count):
    """Appends the likeliest token to `start`, `count` times."""
    model.eval()
    tokens = list(start)
    for _ in range(count):
        tokens.append(model(kg.asarray([tokens[-len(start) :]]))[0, -1].argmax().item())
    return tokens


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, default=Path(__file__))
    sizes = {"steps": 500, "batch-size": 32, "length": 64, "width": 128, "heads": 4, "layers": 2, "sample": 200}
    for name, default in (sizes | {"lr": 5e-3, "dropout": 0.1, "seed": 0}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"default: {default}")
    parser.add_argument("--device", default=os.environ.get("KGEN_DEVICE") or "auto", help='such as "wgpu" or "cpu"')
    options = parser.parse_args(arguments)
    try:
        text = options.text.read_text(encoding="utf-8", errors="replace")
        if len(text) <= options.length or min(options.steps, options.length, options.batch_size) < 1:
            parser.error("the text must be longer than --length, and the sizes at least 1")
        symbols, tokens = np.unique(list(map(ord, text)), return_inverse=True)
        tokens = tokens.astype(np.int32)
        with kg.device(options.device) as device:
            ops.random.seed(options.seed)
            shape = options.length, options.width, options.heads, options.layers
            model = Transformer(len(symbols), *shape, options.dropout)
            print(f"Training {sum(p.size for p in model.parameters()):,} parameters on {device.name}")
            print("The loss went from {:.3f} to {:.3f}. It continues the text:".format(*train(model, tokens, options)))
            print("".join(map(chr, symbols[continued(model, tokens[: options.length].tolist(), options.sample)])))
    except (kg.Error, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
