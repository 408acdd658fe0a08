"""How `classify` finds and reads a model and its configuration, and what it says of bad ones."""

import http.server
import json
import os
import threading
import zipfile

import ml_dtypes
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from commands import assert_one_line, run
from ndnn._cli import DEFAULT_MODEL, checkpoint
from ndnn._cli.config import read_config


def test_resnet50_names_the_sample(command):
    assert command("--model", "timm/resnet50.a1_in1k", "--top", 1).stdout.endswith("%  espresso\n")


def test_a_prefix_changes_nothing_and_a_missing_classifier_is_one_line(command, folder, three_classes):
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet18"}))
    save_file({f"module.{key}": array for key, array in three_classes.items()}, folder / "prefixed.safetensors")
    done = command("--model", folder / "prefixed.safetensors")
    assert (done.returncode, done.stdout) == (0, command("--model", folder).stdout)
    save_file({key: array for key, array in three_classes.items() if "fc." not in key}, folder / "body.safetensors")
    assert_one_line(command("--model", folder / "body.safetensors"), "no classifier")


@pytest.mark.parametrize("name", [".", "model.safetensors"])
@pytest.mark.parametrize(
    ("config", "label"),
    [
        (None, "class 1"),
        ({"label_names": ["fish", "coffee", "banana"]}, "coffee"),
        ({"id2label": {"2": "banana", "0": "fish", "1": "coffee"}}, "coffee"),
    ],
)
def test_a_model_with_its_own_classes_has_its_own_labels(command, folder, name, config, label):
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    done = command("--model", folder / name)
    assert done.returncode == 0
    _, best, *others = done.stdout.splitlines()
    assert best.endswith(f"%  {label}")
    assert len(others) == 2


def test_bfloat16_weights_give_what_their_values_give_in_float32(folder, three_classes):
    """In a new process, which has not imported ml_dtypes."""
    short = {key: array.astype(ml_dtypes.bfloat16) for key, array in three_classes.items()}
    save_file(short, folder / "short.safetensors")
    save_file({key: array.astype(np.float32) for key, array in short.items()}, folder / "wide.safetensors")
    done, wide = (run("classify", "--model", folder / f"{name}.safetensors") for name in ("short", "wide"))
    assert (done.returncode, done.stdout) == (0, wide.stdout)


def test_the_configuration_sets_the_preprocessing(folder):
    config = {"input_size": [3, 64, 64], "crop_pct": 1, "interpolation": "bilinear", "mean": [0] * 3, "std": [1] * 3}
    (folder / "config.json").write_text(json.dumps({"pretrained_cfg": config}))
    Image.new("RGB", (80, 70), (0, 51, 255)).save(folder / "flat.png")
    pixels = checkpoint.load_checkpoint(str(folder)).preprocessing.read(folder / "flat.png")
    np.testing.assert_allclose(pixels, np.broadcast_to(np.reshape([0, 0.2, 1], (3, 1, 1)), (3, 64, 64)), rtol=1e-6)


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"label_names": ["one"]}', '{"pretrained_cfg": {"input_size": [3, 99999, 99999]}}']
)
def test_a_bad_configuration_is_one_line(command, folder, text):
    (folder / "config.json").write_text(text)
    assert_one_line(command("--model", folder), "config.json")


BAD_VALUES = {
    "input_size": [224, [], [1, 224, 224], [3, 0, 224], [3, 224, 1.5], [3, 224, "224"]],
    "crop_pct": [0, 1.5, "0.9", True, float("nan")],
    "crop_mode": ["rrc", 1],
    "interpolation": ["cubic", 3],
    "mean": [0.5, [0.5], [124, 116, 104], [0.5, 0.5, None], [float("nan")] * 3],
    "std": [[0, 1, 1], [-1, 1, 1], [1e-50] * 3, [float("inf")] * 3, "1"],
    "architecture": [18, "resnetaa50", "resnetblur18", "resnet50_gn", "resnet18d", "seresnet18", "resnetv2_50"],
    "global_pool": ["max", "avgmax"],
    "model_args": [[], {"act_layer": "silu"}, {"output_stride": 8}, {"aa_layer": "avg"}],
    "pretrained_cfg": [[]],
}


@pytest.mark.parametrize("key", BAD_VALUES)
def test_a_bad_value_is_named_with_what_it_may_be(command, folder, key):
    for value in [None, *BAD_VALUES[key]]:
        at_top = key in ("architecture", "global_pool", "model_args", "pretrained_cfg")
        config = {"pretrained_cfg": {}, key: value} if at_top else {"pretrained_cfg": {key: value}}
        (folder / "config.json").write_text(json.dumps(config))
        assert_one_line(command("--model", folder), f"configuration: {key} ", "; expected")


@pytest.mark.parametrize("labels", ["abc", 3, [None] * 3, {"1": "a", "2": "b", "3": "c"}])
def test_bad_labels_are_named(command, folder, labels):
    (folder / "config.json").write_text(json.dumps({"label_names": labels}))
    assert_one_line(command("--model", folder), "label_names is")


def test_plain_architectures_pass():
    names = {
        "resnet18": 18,
        "tv_resnet152": 152,
        "wide_resnet50_2": 50,
        "resnext101_32x8d": 101,
        "resnet34.a1_in1k": 34,
    }
    for name, depth in names.items():
        assert read_config({"architecture": name, "model_args": {"drop_rate": 0.1}}).depth == depth


def test_an_architecture_must_be_that_of_the_weights(command, folder):
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet34"}))
    assert_one_line(command("--model", folder), "architecture has 34 layers")


def test_an_older_configuration_has_its_preprocessing_at_the_top():
    assert read_config({"architecture": "resnet18", "input_size": [3, 32, 48]}).preprocessing.size == (48, 32)


@pytest.mark.parametrize("name", ["weights.pth", "pytorch_model.bin", "model.safetensors"])
def test_a_pytorch_checkpoint_is_named(command, tmp_path, name):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    for model in (tmp_path / name, tmp_path):
        assert_one_line(command("--model", model), "is a PyTorch checkpoint", "save_file")


def test_a_checkpoint_of_transformers_is_named(command, tmp_path):
    save_file({"resnet.embedder.embedder.convolution.weight": np.ones(1)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["ResNetForImageClassification"]}))
    assert_one_line(command("--model", tmp_path), "Transformers' key names", "timm")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"layer1.0.conv1.weight": np.zeros((64, 64, 1, 1), np.float32)}, "plain ResNet"),
        ({"fc.bias": np.full(3, np.nan, np.float32)}, "NaN"),
    ],
)
def test_wrong_weights_are_one_line(command, tmp_path, three_classes, change, words):
    save_file(three_classes | change, tmp_path / "model.safetensors")
    assert_one_line(command("--model", tmp_path), words)


@pytest.mark.parametrize("size", [0, 100, 1_000_000])
def test_a_cut_weights_file_is_one_line(command, folder, size):
    os.truncate(folder / "model.safetensors", size)
    assert_one_line(command("--model", folder), "cannot read", "model.safetensors")


def test_a_missing_model_is_one_line(command, tmp_path):
    assert_one_line(command("--model", tmp_path), "has no model.safetensors")
    for name in (tmp_path / "gone", "weights/gone.safetensors", "resnet18"):
        assert_one_line(command("--model", name), name, "no file or folder")


def test_an_offline_download_is_one_line(tmp_path):
    assert_one_line(run("classify", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path)), "cannot download", DEFAULT_MODEL)


@pytest.mark.parametrize(("code", "words"), [("RepoNotFound", "no such model"), ("EntryNotFound", "has no")])
def test_a_refused_download_is_one_line(tmp_path, code, words):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1", "HF_HUB_OFFLINE": "0"}
        done = run("classify", "--model", "owner/model", HF_HUB_CACHE=str(tmp_path), **hub)
        server.shutdown()
    assert_one_line(done, "owner/model", words)


@pytest.mark.parametrize("known_to_be_missing", [True, False])
def test_a_cached_model_with_no_configuration_runs_offline(tmp_path, three_classes, known_to_be_missing):
    repository, commit = tmp_path / "models--owner--model", "0" * 40
    for part in ("refs", f"snapshots/{commit}", f".no_exist/{commit}"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    save_file(three_classes, repository / "snapshots" / commit / "model.safetensors")
    if known_to_be_missing:
        (repository / ".no_exist" / commit / "config.json").touch()
    done = run("classify", "--model", "owner/model", "--top", 1, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert done.stdout.endswith("%  class 1\n"), done.stderr
    assert ("the defaults apply" in done.stderr) != known_to_be_missing


def test_what_an_ascii_locale_lacks_is_escaped(folder):
    (folder / "config.json").write_text(json.dumps({"label_names": ["fish", "caf\xe9", "banana"]}))
    ascii_locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}
    done = run("classify", "--model", folder, "--top", 1, **ascii_locale)
    assert done.stdout.endswith("%  caf\\xe9\n"), done.stderr
