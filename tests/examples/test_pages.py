"""The pages that run a whole model, in Chromium.

A software device takes minutes over the real models, so by default the pages are built on small random ones. With
KGEN_THOROUGH=1 they are built as their commands build them. KGEN_SCREENSHOTS names a folder for pictures of them.
"""

import os
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from examples.browser import generate, search
from examples.gpt2.checkpoint import locate
from tests.export.test_hosts import browser  # noqa: F401
from tests.support import judges, peers
from tests.support.onnx_models import model_of, normal, saved
from tests.support.spread import THOROUGH

pytestmark = pytest.mark.driver


def byte_tokeniser(folder):
    """A file for a tokeniser with one token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokeniser = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokeniser.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokeniser.decoder = tokenizers.decoders.ByteLevel()
    tokeniser.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


def text_of(browser, name):  # noqa: F811
    return browser.do("evaluate", "(id) => document.getElementById(id).textContent", name)


def wait_for(browser, condition):  # noqa: F811
    browser.do("wait", f"{condition} || document.getElementById('status').className")
    assert text_of(browser, "status").startswith("Running on")


def photograph(browser, name, folder):  # noqa: F811
    browser.do("screenshot", str(Path(os.environ.get("KGEN_SCREENSHOTS", folder), name)))


def test_the_search_page_ranks_by_the_model_s_vectors(browser, tmp_path):  # noqa: F811
    judges.require("npm")
    if THOROUGH:
        model, vocabulary = search.download()
    else:
        text = """g(int64[B,L] input_ids, int64[B,L] attention_mask, int64[B,L] token_type_ids) => (float[B,L,8] y) {
            rows = Gather(table, input_ids)  y = Tanh(rows) }"""
        model, vocabulary = saved(model_of(text, table=normal(256, 8)), tmp_path), byte_tokeniser(tmp_path)
    search.build(tmp_path / "site", model, vocabulary)
    tokeniser, peer = tokenizers.Tokenizer.from_file(str(vocabulary)), peers.onnx_runtime(model)
    tokeniser.no_padding()

    def vector(text):
        ids = np.array([tokeniser.encode(text).ids])
        total = peer(input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))[0][0].sum(0)
        return total / np.linalg.norm(total)

    browser.do("open", browser.url(tmp_path / "site" / "index.html"))
    wait_for(browser, "document.getElementById('timing').textContent")
    photograph(browser, "search.png", tmp_path)
    query, passages = "Why does the SEA rise? <b>Café</b>", text_of(browser, "passages").splitlines()
    browser.do("fill", "#query", query)
    wait_for(browser, "document.getElementById('timing').textContent.includes('<b>')")
    rows = "() => [...document.querySelectorAll('li')].map((li) => [li.lastChild.textContent, li.firstChild.value])"
    shown, scores = zip(*browser.do("evaluate", rows, None), strict=True)
    expected = {text: max(float(vector(text) @ vector(query)), 0) for text in passages}
    # The page's weights are rounded to f16.
    np.testing.assert_allclose(scores, [expected[text] for text in shown], atol=2e-3)
    np.testing.assert_allclose(scores, sorted(expected.values(), reverse=True)[:5], atol=2e-3)


def test_the_gpt2_page_writes_what_transformers_does(browser, tmp_path):  # noqa: F811
    judges.require("npm")
    torch, transformers = peers.torch(), peers.require("transformers")
    if THOROUGH:
        folder = locate(generate.MODEL)
    else:
        torch.manual_seed(0)
        sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 256, "initializer_range": 0.5}
        config = transformers.GPT2Config(**sizes, bos_token_id=255, eos_token_id=255)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder := byte_tokeniser(tmp_path).parent)
    generate.build(tmp_path / "site", folder)
    tokeniser = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    peer = transformers.GPT2LMHeadModel.from_pretrained(folder).eval()
    browser.do("open", browser.url(tmp_path / "site" / "index.html"))
    wait_for(browser, "!document.getElementById('write').disabled")
    browser.do("fill", "#temperature", "0")
    # The second text is the shorter, so what the first left in the cache must not count.
    for prompt, count in (text_of(browser, "prompt"), 3 if THOROUGH else 8), ("Then", 2 if THOROUGH else 5):
        browser.do("fill", "#prompt", prompt)
        browser.do("fill", "#count", str(count))
        browser.do("evaluate", "() => document.getElementById('write').click()", None)
        wait_for(browser, f"document.getElementById('timing').textContent.startsWith('{count} tokens')")
        ids = tokeniser.encode(prompt).ids
        written = peer.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :]
        assert text_of(browser, "written") == tokeniser.decode(written.tolist())
    photograph(browser, "generate.png", tmp_path)
