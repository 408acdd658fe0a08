"""The strided copy behind the CPU's `dense` and `deliver`."""

import numpy as np
import pytest

from ndnn._core.arrays import CPU

pytestmark = pytest.mark.usefixtures("cpu")
each_size = pytest.mark.parametrize("element", ["u1", "u2", "u4", "u8"])
LENGTHS = 1, 2, 3, 3, 4, 5, 7, 9, 16, 17, 33, 64, 70, 256, 300, 1024, 1500


def random_shape(rng):
    while np.prod(shape := rng.choice(LENGTHS, rng.integers(1, 6))) > 60_000:
        pass
    return shape


def random_view(rng, shape):
    """The shape of an array, and a function that gives a view of it with the axes `shape`."""
    order, is_sliced = rng.permutation(len(shape)), rng.random() < 0.5
    steps = [rng.choice([1, 1, 1, -1, -1, 2, -2, 3]) if is_sliced else 1 for _ in shape]
    spans = [(length - 1) * abs(step) + 1 for length, step in zip(shape, steps, strict=True)]
    whole = [span + (is_sliced and rng.random() < 0.3) for span in spans]
    crop, stride = tuple(map(slice, spans)), tuple(slice(None, None, step) for step in steps)
    return [whole[axis] for axis in order], lambda array: array.transpose(np.argsort(order))[crop][stride]


def random_array(rng, shape, element):
    return np.frombuffer(rng.bytes(np.prod(shape) * np.dtype(element).itemsize), element).reshape(shape)


@each_size
def test_dense_copies_any_view(element):
    rng = np.random.default_rng(0)
    for _ in range(400):
        shape, view = random_view(rng, random_shape(rng))
        source = view(random_array(rng, shape, element))
        copied = CPU.dense(source, source.dtype)
        assert copied.flags.c_contiguous
        assert np.array_equal(copied, source), (source.shape, source.strides)


@each_size
def test_copy_writes_only_the_elements_of_its_target(element):
    rng = np.random.default_rng(1)
    for _ in range(200):
        source = random_array(rng, random_shape(rng), element)
        shape, view = random_view(rng, source.shape)
        memory, expected = np.zeros((2, *shape), element)
        view(expected)[...] = source
        CPU.copy(source, view(memory))
        assert np.array_equal(memory, expected), (source.shape, view(memory).strides)


@each_size
def test_dense_copies_any_broadcast(element):
    rng = np.random.default_rng(2)
    for _ in range(200):
        shape = random_shape(rng)
        source = np.broadcast_to(random_array(rng, np.where(rng.random(len(shape)) < 0.5, shape, 1), element), shape)
        assert np.array_equal(CPU.dense(source, source.dtype), source), (source.shape, source.strides)


@pytest.mark.parametrize("step", [-1, -2])
@pytest.mark.parametrize("shape", [(2, 40, 33, 1, 3, 3), (1, 64, 64, 3, 5, 4), (1, 3, 20, 1, 1, 7)])
def test_flipped_filters(shape, step):
    weight = random_array(np.random.default_rng(2), shape, "u4")
    flipped = weight.transpose(0, 2, 1, 3, 4, 5)[..., ::step, ::step, ::step]
    assert np.array_equal(CPU.dense(flipped, flipped.dtype), flipped)


PHOTO_VIEWS = {
    "rotated": np.rot90,
    "rotated back": lambda photo: np.rot90(photo, 3),
    "planes": lambda photo: photo.transpose(2, 0, 1),
    "planes of BGR": lambda photo: photo[..., ::-1].transpose(2, 0, 1),
    "Fortran": np.transpose,
}


@pytest.mark.parametrize("view", PHOTO_VIEWS)
@pytest.mark.parametrize(
    ("shape", "element"),
    [((45, 70, channels), element) for channels in (1, 2, 3, 4, 8) for element in ("u1", "u2")]
    + [((1201, 1024, 3), "u4"), ((1500, 1501, 4), "u1")],  # large enough to fetch ahead
)
def test_views_of_photos(shape, element, view):
    photo = random_array(np.random.default_rng(3), shape, element)
    source, back = PHOTO_VIEWS[view](photo), np.zeros_like(photo)
    copied = CPU.dense(source, source.dtype)
    CPU.copy(copied, PHOTO_VIEWS[view](back))
    assert np.array_equal(copied, source)
    assert np.array_equal(back, photo)
