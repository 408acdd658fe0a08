"""ResNet against the float64 reference, on real and on random weights."""

import functools
import pickle

import numpy as np
import pytest

import ndnn
import reference
from accuracy import BOUNDS, FLOATS, assert_close
from rounding import LOGITS_BOUND, real_photos, rounds


@functools.cache
def pretrained(name="timm/resnet18.a1_in1k"):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(name, "model.safetensors"))


@functools.cache
def random_state(depths, stem=64, bottleneck=None, groups=1):
    """`bottleneck` is the width inside such blocks in the first stage."""
    random, state = np.random.default_rng(0), {}

    def add(conv, norm, *shape):
        state[f"{conv}.weight"] = (random.random(shape, np.float32) - 0.5) * 3 / np.prod(shape[1:], dtype="f") ** 0.5
        for key, centre in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            state[f"{norm}.{key}"] = random.normal(centre, 0.1, shape[0]).astype(np.float32)
        state[f"{norm}.num_batches_tracked"] = np.array(7)

    add("conv1", "bn1", channels := stem, 3, 7, 7)
    for stage, depth in enumerate(depths):
        for index in range(depth):
            name, width = f"layer{stage + 1}.{index}", (4 * stem if bottleneck else stem) << stage
            if bottleneck:
                inner = bottleneck << stage
                shapes = (inner, channels, 1, 1), (inner, inner // groups, 3, 3), (width, inner, 1, 1)
            else:
                shapes = (width, channels, 3, 3), (width, width, 3, 3)
            for place, shape in enumerate(shapes, 1):
                add(f"{name}.conv{place}", f"{name}.bn{place}", *shape)
            if width != channels:
                add(f"{name}.downsample.0", f"{name}.downsample.1", width, channels, 1, 1)
            channels = width
    return state | {"fc.weight": random.normal(0, 0.05, (10, channels)), "fc.bias": random.normal(size=10)}


def resnet50():
    return pretrained("timm/resnet50.a1_in1k")


def resnet18():
    return random_state((2, 2, 2, 2))


def small_resnext():
    return random_state((2, 1), stem=4, bottleneck=8, groups=4)


ARCHITECTURES = {
    "resnet34": {"depths": (3, 4, 6, 3)},
    "three stages": {"depths": (1, 3, 1), "stem": 10},
    "over ten blocks": {"depths": (1, 2, 12, 1), "stem": 8, "bottleneck": 8},
    "wide": {"depths": (2, 1, 1, 2), "stem": 8, "bottleneck": 16},
    "resnext": {"depths": (2, 2, 1, 1), "stem": 16, "bottleneck": 32, "groups": 8},
}


@functools.cache
def images_and_logits(state, shape, dtype):
    x = np.random.default_rng(1).standard_normal(shape).astype(dtype)
    return x, reference.resnet(state(), x)


def check_model(device, state, shapes, dtype=np.float32):
    if device.is_emulated:
        pytest.skip("too large for the emulator")
    model = ndnn.models.ResNet(state())
    for shape in shapes:
        x, expected = images_and_logits(state, shape, dtype)
        y = device.call(model, x)
        assert y.dtype == dtype
        assert_close(y, expected, 10 * BOUNDS[dtype])


def test_pretrained_resnet18(device):
    check_model(device, pretrained, [(1, 3, 224, 224), (2, 3, 97, 131), (3, 3, 1, 33)])


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_pretrained_resnet18_in_other_types(device, dtype):
    check_model(device, pretrained, [(1, 3, 65, 50)], dtype)


def test_fast_precision_on_real_photos(cpu):
    x, model = real_photos().transpose(0, 3, 1, 2), ndnn.models.ResNet(pretrained(), precision="fast")
    fast, full = model(x), ndnn.models.ResNet(pretrained())(x)
    for pair in zip(fast, full, strict=True):
        assert_close(*pair, LOGITS_BOUND)
    assert np.array_equal(fast, full) != rounds(cpu)


@pytest.mark.parametrize("state", [resnet18, small_resnext])
def test_every_layer_has_the_model_s_precision_also_after_a_pickle(state):
    fast, full = (pickle.loads(pickle.dumps(ndnn.models.ResNet(state(), precision=each))) for each in ("fast", "full"))
    assert repr(fast).count("precision='fast'") == repr(fast).count("<") - 1
    assert "precision" not in repr(full)
    with pytest.raises(ValueError, match="precision is 'half'"):
        ndnn.models.ResNet(state(), precision="half")


def test_a_batch_too_large_for_the_cache(cpu):
    x, expected = images_and_logits(pretrained, (2, 3, 97, 131), np.float32)
    order = np.random.default_rng(0).integers(2, size=47)
    assert_close(cpu.call(ndnn.models.ResNet(pretrained()), x[order]), expected[order], 1e-4)


def test_pretrained_resnet50(device):
    check_model(device, resnet50, [(1, 3, 64, 75)])


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_shapes_give_the_architecture(device, name):
    check_model(device, functools.partial(random_state, **ARCHITECTURES[name]), [(2, 3, 45, 70)])


def test_features_need_no_classifier(device):
    state = {key: array for key, array in small_resnext().items() if not key.startswith("fc.")}
    model, x = ndnn.models.ResNet(state), np.random.default_rng(1).standard_normal((2, 3, 13, 18), np.float32)
    assert_close(device.call(model.features, x), reference.resnet_features(state, x), 1e-4)
    assert device.call(model.features, x[:0]).shape == (0, 32)
    with pytest.raises(ValueError, match=r"no 'fc\.weight'.*features"):
        device.call(model, x)


@pytest.mark.parametrize("prefix", ["module.", "model._orig_mod.", "layer1."])
def test_a_shared_prefix_is_dropped(prefix):
    state = {prefix + key: array for key, array in small_resnext().items()} | {"epoch": 3}
    x, expected = images_and_logits(small_resnext, (1, 3, 20, 20), np.float32)
    assert_close(ndnn.models.ResNet(state)(x), expected, 1e-4)
    del state[f"{prefix}bn1.bias"]
    with pytest.raises(ValueError, match=f"no '{prefix}bn1.bias'"):
        ndnn.models.ResNet(state)


def test_pickles_hold_the_weights_once_and_those_of_a_state_dict_load():
    class FirstRelease:
        def __reduce__(self):
            state = {"format": 1, "arguments": {"state_dict": resnet18()}}
            return object.__new__, (ndnn.models.ResNet,), state

    x, expected = images_and_logits(resnet18, (1, 3, 20, 20), np.float32)
    model = pickle.loads(pickle.dumps(FirstRelease()))
    assert_close(model(x), expected, 1e-4)
    assert len(pickle.dumps(model)) < 1.01 * sum(array.nbytes for array in resnet18().values())
    model = ndnn.models.ResNet(small_resnext())
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(x), model(x))


@pytest.mark.peers
def test_tensors_serve_as_weights_and_images():
    import torch

    model = ndnn.models.ResNet({key: torch.from_numpy(array) for key, array in small_resnext().items()})
    x, expected = images_and_logits(small_resnext, (1, 3, 20, 20), np.float32)
    for memory_format in (torch.contiguous_format, torch.channels_last):
        assert_close(model(torch.from_numpy(x).contiguous(memory_format=memory_format)), expected, 1e-4)


def test_a_model_is_a_prepared_layer(draw):
    state = {key: array.copy() for key, array in resnet18().items()}
    model, (x, expected) = ndnn.models.ResNet(state), images_and_logits(resnet18, (1, 3, 20, 20), np.float32)
    for array in state.values():
        array.fill(0)
    out = np.empty((1, 20), np.float32)[:, ::2]
    assert model(np.asfortranarray(x), out=out) is out
    assert_close(out, expected, 1e-4)
    assert_close(pickle.loads(pickle.dumps(model))(x), expected, 1e-4)
    for dtype in FLOATS:
        assert model(x[:0].astype(dtype)).shape == (0, 10)
    for wrong in (x[0], x.transpose(0, 2, 3, 1), x[..., :0]):
        with pytest.raises(ValueError, match=r"x has shape.*\(N, 3, H, W\)"):
            model(wrong)


@pytest.mark.parametrize("key", ["conv1.weight", "layer2.0.downsample.1.running_var", "fc.bias"])
def test_a_missing_or_misshapen_array_is_named(key):
    rest = {name: array for name, array in resnet18().items() if name != key}
    for state in (rest, rest | {key: resnet18()[key][:-1]}):
        with pytest.raises(ValueError, match=key):
            ndnn.models.ResNet(state)


@pytest.mark.parametrize(
    "change",
    [
        {"layer1.0.conv1.weight": np.ones((64, 64, 1, 1))},
        {"conv1.weight": np.ones((64, 3, 3, 3))},  # whose stride no shape tells
        {"layer1.3.conv1.weight": np.ones((64, 64, 3, 3))},  # after a gap
        {"layer1.0.se.fc1.weight": np.ones((4, 64, 1, 1))},
        {"layer4.2.conv1.weight": np.ones((1, 1, 3, 3))},
        {"conv1.bias": np.ones(64)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_architecture_is_refused(change):
    with pytest.raises(ValueError, match="plain ResNet"):
        ndnn.models.ResNet(resnet18() | change)


@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.parametrize("key", ["pool.p", "fc.lora_A", "layer1.0.gamma", "conv1.weight_mask", "mean", "pool.step", 7])
def test_an_unknown_key_is_named(key, prefix):
    state = {prefix + name: array for name, array in small_resnext().items()}
    for name in (key, f"{prefix}{key}"):
        with pytest.raises(ValueError, match=f"has {name!r}; expected only"):
            ndnn.models.ResNet(state | {name: np.ones(1)})


@pytest.mark.parametrize("shape", [(8, 3, 3, 3), (6, 2, 3, 3), (8, 0, 3, 3), (8, 16, 3, 3)])
def test_unequal_groups_are_named(shape):
    with pytest.raises(ValueError, match=r"layer1\.1\.conv2\.weight.*groups"):
        ndnn.models.ResNet(small_resnext() | {"layer1.1.conv2.weight": np.ones(shape)})


def test_any_one_missing_parameter_is_named():
    for key in small_resnext():
        if not key.endswith("num_batches_tracked"):
            with pytest.raises(ValueError, match=f"no '{key}'"):
                ndnn.models.ResNet({name: array for name, array in small_resnext().items() if name != key})


def test_what_is_no_state_dict_is_refused():
    with pytest.raises(ValueError, match="state_dict"):
        ndnn.models.ResNet({})
    with pytest.raises(TypeError, match="state_dict"):
        ndnn.models.ResNet("model.safetensors")


def test_arrays_under_other_names_are_pointed_out():
    for state, advice in [
        ({"resnet.embedder.embedder.convolution.weight": 0}, "Transformers"),
        ({f"body.{key}": array for key, array in resnet18().items()} | {"head.bias": 0}, "prefix 'body.'"),
        ({"epoch": 3, "model": resnet18()}, r"Pass state_dict\['model'\]"),
    ]:
        with pytest.raises(ValueError, match=advice):
            ndnn.models.ResNet(state)
    with pytest.raises(TypeError, match=r"torch\.load"):
        ndnn.models.ResNet("resnet18.pth")


def test_images_on_other_axes_are_pointed_out():
    model, x = ndnn.models.ResNet(resnet18()), np.ones((1, 8, 8, 3), np.float32)
    for wrong, advice in [(x, r"transpose\(0, 3, 1, 2\)"), (x[0], r"transpose\(2, 0, 1\)"), (x[0].T, r"x\[None\]")]:
        with pytest.raises(ValueError, match=advice):
            model(wrong)
    assert set(model.__getstate__()) == {"format", "arguments"}


def test_a_uint8_photo_is_refused_with_the_advice_to_normalise_it():
    with pytest.raises(TypeError, match="expected normalised floats"):
        ndnn.models.ResNet(resnet18())(np.ones((1, 3, 8, 8), np.uint8))


def test_a_state_dict_in_bfloat16(draw):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    state, x = {key: value.astype(bfloat16) for key, value in small_resnext().items()}, draw.array((1, 3, 32, 32))
    widened = {key: value.astype(np.float32) for key, value in state.items()}
    np.testing.assert_array_equal(ndnn.models.ResNet(state)(x), ndnn.models.ResNet(widened)(x))
