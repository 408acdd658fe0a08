"""The examples in docstrings, the README and docs/ run, and print what they show."""

import doctest
import json
import re
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import backends
import ndnn

ROOT = Path(__file__).parents[2]
MODULES = {"": ndnn, "models.": ndnn.models, "grad.": ndnn.grad}
PUBLIC = {
    prefix + name: getattr(module, name)
    for prefix, module in MODULES.items()
    for name in module.__all__
    if f"{name}." not in MODULES
}


def run_session(text, name, namespace):
    test = doctest.DocTestParser().get_doctest(text, namespace, name, name, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, clear_globs=False)
    assert attempted
    assert not failed
    namespace.update(test.globs)


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring(name):
    run_session(PUBLIC[name].__doc__, name, {"np": np, "ndnn": ndnn})


def blocks_of(path):
    return re.findall(r"^```(?:python|pycon)\n(.*?)^```", path.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def pages():
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        if blocks := blocks_of(path):
            plain = [block for block in blocks if not re.search(r"\b(torch|paddle)\b", block)]
            yield pytest.param(plain, id=path.name)
            if plain != blocks:
                yield pytest.param(blocks, id=f"{path.name}-peers", marks=pytest.mark.peers)


@pytest.mark.parametrize("blocks", list(pages()))
def test_page(blocks, tmp_path, monkeypatch):
    """A page's Python blocks share one namespace. Those that use CuPy run on the emulator if there is no GPU."""
    monkeypatch.chdir(tmp_path)
    namespace = {}
    with backends.activated("emulator") if "cupy" in "".join(blocks) and not backends.has_gpu() else nullcontext():
        for block in blocks:
            if block.startswith(">>>"):
                run_session(block, "page", namespace)
            else:
                exec(block, namespace)


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert [name for name in PUBLIC if not re.search(rf"\b{name.removeprefix('grad.')}\(", text)] == []


def test_the_recipe_for_transformers_names_gives_a_working_resnet():
    """The page's own check cannot tell arrays of one shape apart."""
    from huggingface_hub import hf_hub_download
    from skimage import data

    (recipe,) = [block for block in blocks_of(ROOT / "docs" / "porting.md") if "def torchvision_name" in block]
    namespace = {}
    exec(f"import numpy as np, ndnn\nfrom safetensors.numpy import load_file\n{recipe}", namespace)
    photo = ndnn.resize(data.chelsea(), 224, antialias=True, data_format="HWC") / 255
    x = ((photo - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])).transpose(2, 0, 1)[None]
    labels = json.loads(Path(hf_hub_download("microsoft/resnet-18", "config.json")).read_text())["id2label"]
    assert " cat" in labels[str(namespace["model"](x).argmax())]
