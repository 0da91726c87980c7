"""Builds a page that searches by meaning, with MiniLM from its published ONNX file, and serves it.

python -m examples.browser.search [PORT]
"""

from pathlib import Path

from huggingface_hub import hf_hub_download

import kgen as kg
from examples.browser.build import serve
from examples.browser.sites import HERE, add_tokeniser, copy_page
from kgen import ops

MODEL = "Xenova/all-MiniLM-L6-v2"


def download() -> tuple[Path, Path]:
    """The model's ONNX file and its tokeniser's, in the Hub's own cache."""
    return Path(hf_hub_download(MODEL, "onnx/model.onnx")), Path(hf_hub_download(MODEL, "tokenizer.json"))


def build(site: Path, model: Path, vocabulary: Path) -> None:
    minilm = kg.load_onnx(model, "cpu", kg.f16)

    def embed(input_ids: kg.Array, attention_mask: kg.Array) -> kg.Array:
        """A unit vector for each text: the direction of the mean of its tokens' vectors."""
        hidden = minilm(input_ids, attention_mask, ops.zeros_like(input_ids))
        return ops.normalize(ops.sum(hidden * attention_mask[:, :, None], axis=1))

    # One plan is for a query, and one for a batch of passages.
    kg.compile(embed, "i32[B, L], i32[B, L]", typical=[{"B": 1, "L": 16}, {"B": 16, "L": 64}]).save(site, host="js")
    add_tokeniser(vocabulary, site)
    copy_page("search", site)


if __name__ == "__main__":
    build(HERE / "build" / "search", *download())
    serve(HERE / "build" / "search")
