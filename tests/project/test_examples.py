"""The programs in examples/ run, and their networks agree with the float64 reference."""

import functools
import gc
import re
import sys
from itertools import islice

import numpy as np
import pytest
import scipy.ndimage
import skimage.data
from benchmarks import networks
from benchmarks.graph import Graph
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file

import reference
from accuracy import FAST_MODEL_BOUND, assert_close
from examples import convnext, efficientnet, filter_photo, imagenet, mobilenet, style_transfer, train_digits, unet
from processes import in_fresh_process, linux_only, memory_in_use, unsanitized
from rounding import LOGITS_BOUND, always_rounding, real_photos, rounds


@pytest.mark.parametrize("name", ["efficientnet", "mobilenet", "convnext"])
def test_a_pretrained_network_names_the_sample(run, name):
    assert run(name).stdout.splitlines()[0].endswith("%  espresso")


def test_the_unet_gives_each_pixel_a_class(run):
    assert sum(map(int, run("unet").stdout.rpartition(":")[2].split())) == 400 * 600


def test_style_transfer_keeps_the_size(run):
    assert re.search(r"painting \(400, 600, 3\), from -?\d", run("style_transfer").stdout)


def pretrained(module):
    return load_file(hf_hub_download(module.HUB_NAME, "model.safetensors"))


NETWORKS = {
    "efficientnet": (efficientnet.EfficientNet, lambda: pretrained(efficientnet)),
    "mobilenet": (mobilenet.MobileNetV3, lambda: pretrained(mobilenet)),
    "convnext": (convnext.ConvNeXt, lambda: pretrained(convnext)),
    "unet": (unet.UNet, unet.seeded_state),
    "style_transfer": (style_transfer.StyleTransfer, lambda: style_transfer.seeded_state(width=8)),
}


@functools.cache
def network_and_truth(name):
    network, state = NETWORKS[name][0], NETWORKS[name][1]()
    photo = imagenet.prepare(skimage.data.coffee())[0]
    x = np.stack([photo[:192:4, ::4], photo[100:148, 80:136]])
    return network(state), x, np.moveaxis(getattr(reference, name)(state, x.transpose(0, 3, 1, 2)), 1, -1)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_matches_float64(cpu, name):
    network, x, expected = network_and_truth(name)
    assert_close(cpu.call(network, x), expected, 1e-4)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_in_fast_precision_is_near_float64(cpu, name):
    (network, state), (_, x, expected) = NETWORKS[name], network_and_truth(name)
    with always_rounding():
        assert_close(cpu.call(network(state(), precision="fast"), x), expected, FAST_MODEL_BOUND)


@pytest.mark.parametrize("name", ["efficientnet", "mobilenet", "convnext"])
def test_fast_logits_of_real_photos_are_near_the_full_ones(cpu, name):
    network, state = NETWORKS[name]
    fast, full = (network(state(), precision=each)(real_photos()) for each in ("fast", "full"))
    for pair in zip(fast, full, strict=True):
        assert_close(*pair, LOGITS_BOUND)
    assert np.array_equal(fast, full) != rounds(cpu)


@pytest.mark.parametrize("name", ["efficientnet_b0", "mobilenet_v3_small", "convnext_atto"])
def test_the_benchmark_s_seeded_state_has_the_shapes_of_the_pretrained_one(name):
    network = networks.NETWORKS[name]
    seeded = network.seeded_state(Graph((1, 3, 224, 224), "float32", fused=True), 1)
    trained = NETWORKS[network.example][1]()
    shapes = {key: array.shape for key, array in trained.items() if not key.endswith("num_batches_tracked")}
    assert {key: array.shape for key, array in seeded.items()} == shapes


def test_the_filters_match_scipy():
    photo = np.random.default_rng(0).integers(256, size=(40, 600, 3), dtype=np.uint8)
    small, blurred, sharpened, dilated = filter_photo.versions(photo)
    squares = photo.reshape(20, 2, 300, 2, 3)
    assert_close(small, squares.mean((1, 3)))
    np.testing.assert_array_equal(dilated, squares.max((1, 3)), strict=True)
    assert_close(blurred[3:-3, 3:-3], scipy.ndimage.uniform_filter(small, (7, 7, 1))[3:-3, 3:-3])
    assert_close(sharpened, scipy.ndimage.correlate(small, filter_photo.SHARPEN[..., None], mode="nearest"))


def test_a_filtered_picture_is_saved(run, tmp_path):
    run("filter_photo")
    Image.new("L", (30, 50), 77).save(tmp_path / "grey.png")
    run("filter_photo", "grey.png", "--output", "other.png")
    with Image.open(tmp_path / "filtered.png") as sample, Image.open(tmp_path / "other.png") as other:
        assert (sample.size, other.size, other.getextrema()) == ((1200, 200), (1200, 500), ((77, 77),) * 3)


@pytest.mark.parametrize("precision", ["full", "fast"])
def test_training_learns_the_digits(run, tmp_path, precision):
    done = run("train_digits", "--precision", precision, "--plot", "plots/loss.png")
    assert float(re.match(r"([\d.]+)% right on 360 held-out digits", done.stdout)[1]) >= 98
    assert "100%" in done.stderr  # the progress bar
    with Image.open(tmp_path / "plots" / "loss.png") as plot:
        assert plot.format == "PNG"


def start_training(epochs, dtype=np.float32):
    images, _, labels, _ = train_digits.digits(0, dtype)
    rng = np.random.default_rng(0)
    return train_digits.initial_state(rng, dtype), images, labels, train_digits.batches(rng, len(images), epochs)


def test_the_same_code_trains_on_any_device(device, monkeypatch):
    monkeypatch.setattr(train_digits, "WIDTH", 4)
    monkeypatch.setattr(train_digits, "BATCH", 3)
    exact, images, labels, steps = start_training(1, np.float64)
    state = {key: device.put(array.astype(np.float32)) for key, array in exact.items()}
    expected = list(train_digits.train(exact, images, labels, steps[:2]))
    xp = np if device.is_cpu else sys.modules["cupy"]
    losses = list(train_digits.train(state, images.astype(np.float32), labels, steps[:2], xp))
    assert losses == pytest.approx(expected, rel=1e-4)
    for key, array in state.items():
        assert_close(device.get(array), exact[key], 1e-4)
    guesses = train_digits.predict(state, device.put(images[:3].astype(np.float32))).argmax(axis=1).tolist()
    assert guesses == train_digits.predict(exact, images[:3]).argmax(axis=1).tolist()


def bytes_and_objects():
    resident = memory_in_use()[1]
    gc.collect()  # which also empties Python's lists of free objects
    return np.array([resident, sys.getallocatedblocks()])


def growth_over_200_steps():
    training = train_digits.train(*start_training(5))
    list(islice(training, 20))
    before = bytes_and_objects()
    assert len(list(islice(training, 200))) == 200
    return bytes_and_objects() - before


@linux_only
@unsanitized
def test_memory_stays_flat_in_training():
    resident, objects = in_fresh_process(growth_over_200_steps)
    assert resident < 2**20  # one activation kept in each step would be 13 MB at least
    assert objects < 200  # under one a step


@pytest.mark.peers
def test_the_first_losses_match_pytorch():
    import torch
    from torch.nn import functional

    state, images, labels, steps = start_training(train_digits.EPOCHS, np.float64)
    tensors = {
        key: torch.tensor(array, requires_grad=not key.endswith(("mean", "var"))) for key, array in state.items()
    }

    def unit(x, name, stride=1):
        weight, scale, bias = (tensors[f"{name}.{field}"] for field in ("weight", "scale", "bias"))
        y = functional.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        return functional.batch_norm(y, None, None, scale, bias, training=True)

    parameters = [tensor for tensor in tensors.values() if tensor.requires_grad]
    optimiser = torch.optim.SGD(
        parameters, train_digits.RATE, train_digits.MOMENTUM, weight_decay=train_digits.WEIGHT_DECAY
    )
    schedule, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, len(steps)), []
    for batch in steps[:20]:
        x = unit(torch.tensor(images[batch]).permute(0, 3, 1, 2), "stem").relu()
        for block, stride in train_digits.STRIDES.items():
            skip = unit(x, f"{block}.shortcut", stride) if stride > 1 else x
            x = (unit(unit(x, f"{block}.conv1", stride).relu(), f"{block}.conv2") + skip).relu()
        logits = x.mean((2, 3)) @ tensors["head.weight"] + tensors["head.bias"]
        loss = functional.cross_entropy(logits, torch.tensor(labels[batch]))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        expected.append(loss.item())
    losses = list(islice(train_digits.train(state, images, labels, steps), 20))
    assert losses == pytest.approx(expected, rel=0, abs=1e-6)
