"""The transformers in examples/ run, and agree with the float64 reference on their pretrained weights."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import skimage.data
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import reference
from accuracy import assert_close
from examples import embed_photos, generate_text, imagenet, search_sentences

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL_BOUNDS = {"full": 1e-4, "fast": 1e-2}


def pretrained(example):
    return load_file(hf_hub_download(example.HUB_NAME, "model.safetensors"))


@pytest.fixture
def script(capsys, monkeypatch):
    """Runs an example as `python examples/NAME.py` would, and gives the lines that it prints."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *arguments):
        with mock.patch.object(sys, "argv", [name, *map(str, arguments)]):
            runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def test_an_unpadded_batch_matches_each_sentence_by_itself():
    state = pretrained(search_sentences)
    sentences = search_sentences.tokenize(["", *search_sentences.SENTENCES[:2], "A long day, " * 12])
    assert len({len(tokens) for tokens in sentences}) == 4
    expected = [reference.minilm(state, tokens) for tokens in sentences]
    for precision, bound in MODEL_BOUNDS.items():
        assert_close(search_sentences.MiniLM(state, precision=precision)(sentences), expected, bound)


def test_the_search_finds_the_sentence_that_answers(script, tmp_path):
    assert "Grind the beans" in script("search_sentences")[0]
    (tmp_path / "lines").write_text("Nothing happened.\n" * 70 + "The puppy barked.\n")
    lines = script("search_sentences", "a dog", "--file", tmp_path / "lines", "--precision", "fast")
    assert lines[0].endswith("The puppy barked.")


def test_photo_embeddings_match_float64():
    state, photo = pretrained(embed_photos), imagenet.prepare(skimage.data.coffee())[0]
    photos = np.stack([photo[:168:4, ::4], photo[100:142, 80:136]])
    expected = [reference.dinov2(state, each.transpose(2, 0, 1)) for each in photos]
    for precision, bound in MODEL_BOUNDS.items():
        assert_close(embed_photos.DINOv2(state, precision=precision)(photos), expected, bound)


def test_two_views_of_one_thing_are_alike(script):
    itself, other_view, cat = (float(line.split()[0]) for line in script("embed_photos"))
    assert itself == 1
    assert other_view > 0.9
    assert cat < 0.3


def test_steps_with_a_cache_match_the_whole_text_at_once():
    state = pretrained(generate_text)
    model, prompt = generate_text.GPT2(state), [464, 3139, 286, 4881, 318]
    tokens = prompt + list(generate_text.generate(model, prompt, 6, temperature=0, seed=0))
    expected, caches = reference.gpt2(state, tokens), model.new_caches()
    assert tokens[5:] == expected[4:-1].argmax(1).tolist()
    for start, stop in (0, 5), (5, 6), (6, 10), (10, 11):
        assert_close(model(tokens[start:stop], caches), expected[stop - 1], MODEL_BOUNDS["full"])
    fast = generate_text.GPT2(state, precision="fast")
    assert_close(fast(tokens, fast.new_caches()), expected[-1], MODEL_BOUNDS["fast"])


def test_a_text_is_continued(script):
    lines = script("generate_text", "The United States of", "--tokens", 1, "--temperature", 0)
    assert lines == ["The United States of America"]
