"""Finds and reads a GPT-2 checkpoint in the layout of Hugging Face."""

import dataclasses
import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HFValidationError
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from examples.gpt2.model import GPT2, Config

_FILES = ("config.json", "model.safetensors", "tokenizer.json")
_ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
"""Settings that the kernels have built in. With another value, they would give wrong logits."""


def locate(source: str) -> Path:
    """A folder, or a model on the Hub, which is downloaded once into the Hub's own cache."""
    folder = Path(source)
    if not folder.is_dir():
        try:
            for name in _FILES:
                folder = Path(hf_hub_download(source, name)).parent
        except HFValidationError:
            raise FileNotFoundError(f"{source} is neither a folder nor a name that the Hub allows") from None
    if missing := [name for name in _FILES if not (folder / name).is_file()]:
        raise FileNotFoundError(f"{folder} has no {' or '.join(missing)}")
    return folder


def read_config(folder: Path) -> Config:
    settings = json.loads((folder / "config.json").read_text())
    for name, value in _ASSUMED.items():
        if settings.get(name, value) != value:
            raise ValueError(f"{folder} has {name} = {settings[name]!r}, but only {value!r} is supported")
    return Config(
        **{field.name: settings[field.name] for field in dataclasses.fields(Config) if field.name in settings}
    )


def load(folder: Path, precision: str = "f32") -> tuple[GPT2, Tokenizer]:
    """Puts the model on the current device."""
    model = GPT2(read_config(folder), load_file(folder / "model.safetensors"), precision)
    return model, Tokenizer.from_file(str(folder / "tokenizer.json"))
