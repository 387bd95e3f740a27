import contextlib
import http.client
import json
import re
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import framejit

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run_example(name, *arguments):
        framejit.reset()
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(EXAMPLES / name, run_name="__main__")
        assert framejit.stats().graphs >= 1
        return capsys.readouterr().out

    return run_example


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    """A tiny GPT-2 and its tokenizer in a folder, so that nothing is downloaded."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("model")
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate("?abcdefg")}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?").save_pretrained(folder)
    sizes = {"vocab_size": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    torch.manual_seed(0)
    config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def largest_difference(text):
    return float(re.search(r"largest difference from eager: (\S+)", text)[1])


def test_decorator(run):
    assert "graphs=1" in run("decorator.py")


def test_custom_backend(run):
    assert "tensor([ 1.,  3.,  9., 19.])" in run("custom_backend.py")


def test_explain(run, tmp_path):
    assert "if mask.any():" in run("explain.py", tmp_path / "page.html")
    assert "tensor-branch" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_demo(run):
    shown = run("demo.py")
    assert largest_difference(shown) < 1e-4
    assert "1 graph, 0 breaks" in shown


def test_training(run):
    assert float(re.search(r"between the curves: (\S+)", run("train_gpt.py", "--steps", 6))[1]) < 1e-4


def test_pinn(run):
    first, last = map(float, re.search(r"(\S+) at first, (\S+) at last", run("pinn.py", "--steps", 100)).groups())
    assert last < first / 2
    assert framejit.stats().breaks == 1


def test_per_sample_gradients(run):
    assert "graphs=1, breaks=0" in run("per_sample_gradients.py")


def test_pretrained(run, saved_model):
    assert largest_difference(run("pretrained.py", saved_model)) < 1e-4


def test_generation(run, saved_model):
    assert "breaks=0" in run("generation.py", saved_model)
    assert framejit.stats().graphs <= 4


def test_embedding_server(saved_model):
    def post(body, path="/embed"):
        with contextlib.closing(http.client.HTTPConnection(*server.server_address, timeout=60)) as connection:
            connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
            response = connection.getresponse()
            return response.status, json.load(response)

    framejit.reset()
    example = runpy.run_path(EXAMPLES / "embedding_server.py")
    embedder = example["Embedder"](saved_model)
    warm, batches = framejit.stats(), [["a b", "c d e f g é", "b"], ["g"], ["a b c d e f"], ["c d"] * 9]
    with example["make_server"](embedder, 0) as server, ThreadPoolExecutor(5) as pool:
        pool.submit(server.serve_forever)
        try:
            answers = list(pool.map(post, [{"texts": texts} for texts in batches]))
            bad = [b"\xff{", [], {"texts": []}, {"texts": [1]}, {"texts": ["\ud800"]}, {"texts": ["a"] * 65}]
            assert [post(body)[0] for body in bad] == [400] * len(bad)
            assert post(b"", "/other")[0] == 404
        finally:
            server.shutdown()
    assert (framejit.stats().graphs, framejit.stats().cache_hits) == (warm.graphs, warm.cache_hits + len(batches))
    embedder.model = framejit.disable(embedder.model)
    for texts, (status, answer) in zip(batches, answers, strict=True):
        assert status == 200
        torch.testing.assert_close(torch.tensor(answer["embeddings"]), torch.tensor(embedder(texts)))
