"""The examples that train through ndnn.autograd."""

import json
import re

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import ndnn
from accuracy import assert_close
from backends import map_arrays
from examples import fine_tune, train_unet, unet

STEPS = 4


def in_float64(value):
    return map_arrays(lambda array: array.astype(np.float64) if array.dtype.kind == "f" else array, value)


def photo_batches():
    rng = np.random.default_rng(1)
    return [(rng.standard_normal((4, 48, 64, 3), np.float32), rng.integers(3, size=4)) for _ in range(STEPS)]


def test_a_folder_of_photos_becomes_a_model_that_classify_reads(run, command, tmp_path):
    rng, colours = np.random.default_rng(0), {"blå": (0, 0, 200), "red": (200, 0, 0)}
    for name, colour in colours.items():
        (tmp_path / "photos" / name).mkdir(parents=True)
        for index, (suffix, mode) in enumerate([("JPG", "RGB"), ("png", "RGBA"), ("png", "P")]):
            pixels = (colour + rng.integers(50, size=(30 + 20 * index, 40, 3))).astype(np.uint8)
            Image.fromarray(pixels).convert(mode).save(tmp_path / "photos" / name / f"{index}.{suffix}")
        for other in ("notes.txt", "._0.jpg"):
            (tmp_path / "photos" / name / other).write_text("no photo")
    done = run("fine_tune", "photos", "--output", "models/mine", "--epochs", "2")
    assert "right on 2 held-out photos" in done.stdout
    assert "2/2" in done.stderr  # the progress bar
    answer = command("--model", tmp_path / "models" / "mine", "--json", tmp_path / "photos" / "red" / "1.png")
    assert {guess["label"] for guess in json.loads(answer.stdout)["top"]} == set(colours)


@pytest.mark.slow
def test_fine_tuning_learns_the_samples(run, command, tmp_path):
    assert run("fine_tune").stdout.startswith("100.0% right on 12 held-out photos")
    answer = command("--model", tmp_path / "fine-tuned", "--top", 1, tmp_path / "fine-tuned" / "samples" / "cat")
    assert answer.stdout.count("%  cat") == 20


def test_the_saved_model_gives_the_logits_of_the_trained_one(command, tmp_path):
    rng, (parameters, statistics) = np.random.default_rng(0), fine_tune.pretrained(3)
    parameters["fc.weight"] = rng.standard_normal((512, 3), np.float32).T  # a view, which safetensors would scramble
    before = map_arrays(np.copy, parameters | statistics)
    list(fine_tune.train(parameters, statistics, photo_batches()[:2], 2, rng))
    fine_tune.save(parameters, statistics, "abc", tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    np.testing.assert_equal(saved, parameters | statistics)
    assert not any(np.array_equal(saved[key], array) for key, array in before.items())

    photo = fine_tune.make_samples(tmp_path, rng) / "cat" / "0.jpg"
    x = fine_tune.read([photo])
    logits = fine_tune.network(parameters, statistics, x)
    assert_close(ndnn.models.ResNet(saved)(x.transpose(0, 3, 1, 2)), logits, 1e-4)
    guesses = json.loads(command("--model", tmp_path, "--json", photo).stdout)["top"]
    expected = dict(zip("abc", ndnn.softmax(logits[0]).tolist(), strict=True))
    assert {guess["label"]: guess["probability"] for guess in guesses} == pytest.approx(expected, abs=2e-3)


def small_unet(monkeypatch):
    monkeypatch.setattr(train_unet, "SIDE", 12)
    rng = np.random.default_rng(0)
    state = unet.seeded_state(0, train_unet.WIDTHS, len(train_unet.CLASSES), channels=1, rank=3)
    return state, [train_unet.volumes(rng) for _ in range(STEPS)]


def test_the_trained_network_is_the_unet(monkeypatch):
    state, batches = small_unet(monkeypatch)
    list(train_unet.train(state, batches))
    assert_close(unet.UNet(state)(batches[0][0]), train_unet.network(state, batches[0][0]), 1e-4)


def test_the_unet_learns_to_segment(run):
    scores = re.findall(r"([\d.]+)  Dice of", run("train_unet", "--steps", "50").stdout)
    assert len(scores) == 3
    assert min(map(float, scores)) > 0.7


def pytorch_losses(parameters, loss, batches, rates, weight_decay):
    import torch

    tensors = {key: torch.tensor(array, requires_grad=True) for key, array in parameters.items()}
    optimiser, losses = torch.optim.AdamW(tensors.values(), weight_decay=weight_decay), []
    for (x, target), rate in zip(batches, rates, strict=True):
        optimiser.param_groups[0]["lr"] = rate
        optimiser.zero_grad()
        value = loss(tensors, torch.tensor(x).movedim(-1, 1), torch.tensor(target))
        value.backward()
        optimiser.step()
        losses.append(value.item())
    return losses


@pytest.mark.peers
def test_the_first_losses_of_fine_tuning_match_pytorch():
    import torch
    from torch.nn import functional

    masks = np.random.default_rng(0)

    def loss(tensors, x, labels):
        def unit(conv, norm, x, stride=1):
            weight = tensors[f"{conv}.weight"]
            x = functional.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
            return functional.batch_norm(x, None, None, tensors[f"{norm}.weight"], tensors[f"{norm}.bias"], True)

        x = functional.max_pool2d(unit("conv1", "bn1", x, 2).relu(), 3, 2, 1)
        for stage in (1, 2, 3, 4):
            for block, stride in [(f"layer{stage}.0", min(stage, 2)), (f"layer{stage}.1", 1)]:
                skip = unit(f"{block}.downsample.0", f"{block}.downsample.1", x, 2) if stride == 2 else x
                hidden = unit(f"{block}.conv1", f"{block}.bn1", x, stride).relu()
                x = (unit(f"{block}.conv2", f"{block}.bn2", hidden) + skip).relu()
        kept = torch.tensor(masks.random((len(x), 512)) >= fine_tune.DROPOUT)
        features = x.mean((2, 3)) * kept / (1 - fine_tune.DROPOUT)
        return functional.cross_entropy(functional.linear(features, tensors["fc.weight"], tensors["fc.bias"]), labels)

    (parameters, statistics), batches = in_float64(fine_tune.pretrained(3)), in_float64(tuple(photo_batches()))
    rates = np.linspace(fine_tune.RATE, 0, STEPS, endpoint=False).tolist()
    expected = pytorch_losses(parameters, loss, batches, rates, fine_tune.WEIGHT_DECAY)
    losses = list(fine_tune.train(parameters, statistics, batches, STEPS, np.random.default_rng(0)))
    assert losses == pytest.approx(expected, rel=0, abs=1e-9)


@pytest.mark.peers
def test_the_first_losses_of_the_unet_match_pytorch(monkeypatch):
    import torch
    from torch.nn import functional

    def loss(tensors, x, one_hot):
        def apply(function, name, x, **options):
            return function(x, tensors[f"{name}.weight"], tensors[f"{name}.bias"], **options)

        def pair(name, x):
            x = apply(functional.conv3d, f"{name}.conv1", x, padding=1).relu()
            return apply(functional.conv3d, f"{name}.conv2", x, padding=1).relu()

        def level(depth, x):
            x = pair(f"down.{depth}", x)
            if f"up.{depth}.enlarge.weight" not in tensors:
                return x
            below = level(depth + 1, functional.max_pool3d(x, 2))
            enlarged = apply(functional.conv_transpose3d, f"up.{depth}.enlarge", below, stride=2)
            return pair(f"up.{depth}", torch.cat([x, enlarged], 1))

        logits, one_hot = (
            apply(functional.conv3d, "head", level(0, x)).movedim(1, -1).flatten(0, 3),
            one_hot.flatten(0, 3),
        )
        dice = 2 * (logits.softmax(1) * one_hot).sum(0) / (logits.softmax(1) + one_hot).sum(0)
        return 1 - dice.mean() + functional.cross_entropy(logits, one_hot)

    state, batches = small_unet(monkeypatch)
    state, batches = in_float64((state, tuple(batches)))
    expected = pytorch_losses(state, loss, batches, [train_unet.RATE] * STEPS, 0)
    losses = list(train_unet.train(state, batches))
    assert losses == pytest.approx(expected, rel=0, abs=1e-9)
