"""Attention: what it hides, hard data, every route of its kernels, and its memory."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest

import ndnn
import reference
from accuracy import BOUNDS, FLOATS, assert_close
from cases import Case
from ndnn._core import arrays as _arrays
from processes import linux_only, python, unsanitized

FIELDS = "query", "key", "value"


def heads(draw, queries, keys, query_heads=2, key_heads=2, depth=16, width=16, leading=(), dtype=None):
    shapes = (queries, query_heads, depth), (keys, key_heads, depth), (keys, key_heads, width)
    return [draw.array((*leading, *shape), dtype=dtype) for shape in shapes]


def check(device, draw, query, key, value, put=None, **options):
    """Compare both passes with the reference, and give the result and the gradients."""
    arguments = {"query": query, "key": key, "value": value, **options}
    y, stats = device.call(ndnn.attention, put=put, **arguments, return_stats=True)
    Case("attention", arguments | {"return_stats": True}).verify((y, stats))
    case = Case("grad.attention", {"dy": draw.array(y.shape, dtype=y.dtype), **arguments})
    gradients = device.call(ndnn.grad.attention, put=put, **case.arguments, result=(y, stats))
    case.verify(gradients)
    return y, gradients


def test_one_causal_query_sees_every_key(device):
    value = np.arange(5, dtype=np.float32).reshape(5, 1, 1)
    y = device.attention(np.zeros((1, 1, 1), np.float32), value, value, causal=True)
    assert_close(y.ravel(), [2])


def test_a_causal_query_before_the_first_key_gives_zeros(device, draw):
    query, key, value = heads(draw, 3, 2)
    y, gradients = check(device, draw, query, key, value, causal=True)
    assert not y[0].any()
    assert not gradients.query[0].any()
    assert_close(y[1], value[0])


@pytest.mark.parametrize("queries", [1, 500])
def test_a_lone_key_leaves_only_the_value_a_gradient(device, draw, queries):
    _, gradients = check(device, draw, *heads(draw, queries, 1))
    assert not gradients.query.any()
    assert not gradients.key.any()


@pytest.mark.parametrize("is_bool", [True, False])
@pytest.mark.parametrize("queries", [2, 30])
def test_a_query_that_sees_no_key_gives_zeros(device, draw, is_bool, queries):
    query, key, value = heads(draw, queries, 40)
    seen = np.ones((queries, 40), bool)
    seen[1], query[1] = False, np.nan
    y, gradients = check(device, draw, query, key, value, mask=seen if is_bool else np.where(seen, 0, -np.inf))
    assert not y[1].any()
    assert not gradients.query[1].any()
    assert np.isfinite([gradients.key, gradients.value]).all()


def test_a_mask_that_hides_everything_gives_zero_gradients(device, draw):
    y, gradients = check(device, draw, *heads(draw, 30, 40), mask=np.array(False))
    assert not any(array.any() for array in (y, *vars(gradients).values()))


@pytest.mark.parametrize("queries", [1, 30])
def test_left_padding_that_hides_whole_blocks(device, draw, queries):
    starts = np.array([0, 70, 530, 599])
    query, key, value = heads(draw, queries, 600, 1, 1, leading=(4,))
    by_sample = np.arange(600) >= starts[:, None, None, None]
    by_query = np.arange(600) >= np.resize(starts[::-1], queries)[:, None]
    for mask in by_sample, by_query:
        assert np.isfinite(check(device, draw, query, key, value, mask=mask)[0]).all()


@pytest.mark.parametrize("queries", [1, 30])
def test_right_padding_that_holds_nan(device, draw, queries):
    query, key, value = heads(draw, queries, 100, leading=(3,))
    seen = np.arange(100) < np.array([100, 64, 37])[:, None]
    key[~seen] = value[~seen] = np.nan
    assert np.isfinite(check(device, draw, query, key, value, mask=seen[:, None, None])[0]).all()


def test_float16_scores_may_pass_its_range_before_scaling(device, draw):
    query, key, value = heads(draw, 20, 20, depth=64, dtype=np.float16)
    query, key = query + np.float16(60), key + np.float16(60)
    assert (query[0, 0].astype(float) @ key[0, 0]) > 65_504
    y, gradients = check(device, draw, query, key, value, scale=1e-4)
    unscaled = device.attention(query, key, value, scale=1.0)
    assert all(np.isfinite(array).all() for array in (y, unscaled, *vars(gradients).values()))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mask_type", FLOATS)
def test_a_mask_of_the_most_negative_number_stays_finite(device, draw, dtype, mask_type):
    query, key, value = heads(draw, 6, 20, dtype=dtype)
    mask = np.where(np.arange(20) < 15, 0, np.finfo(mask_type).min).astype(mask_type) * np.ones((6, 1), mask_type)
    check(device, draw, query, key, value, mask=mask)
    mask[0], query[0] = np.finfo(mask_type).min, 0  # its scores are all equal, so it takes the mean
    y = device.attention(query, key, value, mask=mask)
    assert_close(y[0], value.mean(0, dtype=float), magnitude=1)
    Case("grad.attention", {"dy": np.ones_like(y), "query": query, "key": key, "value": value, "mask": mask}).check(
        device
    )


def test_neighbouring_query_heads_share_a_key_head(device, draw):
    query, key, value = heads(draw, 7, 9, query_heads=4)
    y, dy = device.attention(query, key, value), draw.array(query.shape)
    gradients = device.call(ndnn.grad.attention, dy, query, key, value)
    each = [(query[:, [head]], key[:, [head // 2]], value[:, [head // 2]]) for head in range(4)]
    alone = [reference.grad.attention(dy[:, [head]], *arrays) for head, arrays in enumerate(each)]
    assert_close(y, np.concatenate([reference.attention(*arrays) for arrays in each], 1))
    assert_close(gradients.key, np.concatenate([alone[0].key + alone[1].key, alone[2].key + alone[3].key], 1))


@pytest.mark.parametrize("garbage", [np.nan, np.inf])
@pytest.mark.parametrize(("queries", "width"), [(1, 16), (1, 20), (30, 80)])
def test_hidden_keys_and_values_play_no_part(device, draw, garbage, queries, width):
    query, key, value = heads(draw, queries, 150, depth=width, width=width)
    seen = (draw.values.random(150) < 0.8) & (np.arange(150) < 140)
    key[~seen] = value[~seen] = garbage
    for mask in seen, np.where(seen, 0, -np.inf).astype(np.float32):
        y, gradients = check(device, draw, query, key, value, mask=mask)
        assert_close(y, reference.attention(query, key[seen], value[seen]))
        assert all(np.isfinite(array).all() for array in vars(gradients).values())
        assert not gradients.key[~seen].any()


@pytest.mark.parametrize("spoiled", FIELDS)
@pytest.mark.parametrize("options", [{"causal": True}, {"lengths": [35, 10, 25]}], ids=str)
def test_a_nan_reaches_only_the_queries_that_see_it(device, draw, spoiled, options):
    arrays = dict(zip(FIELDS, heads(draw, 70, 70), strict=True))
    arrays[spoiled][40, 1, 3] = np.nan
    y, _ = check(device, draw, **arrays, **options)
    assert np.isnan(y[40, 1, 3])
    assert np.isfinite(y[:35]).all()


# Queries, keys, query heads, key heads, and the lengths of a key and of a value.
ROUTES = {
    "few rows, read in place": (12, 150, 2, 2, 16, 16),
    "one more, packed": (13, 150, 2, 2, 16, 16),
    "in place, with values of no whole vectors": (1, 150, 4, 2, 19, 21),
    "in place, in parts": (1, 2100, 6, 3, 32, 32),
    "packed, in parts": (9, 1300, 3, 1, 16, 16),
    "tiles that cut a group": (23, 30, 5, 1, 16, 16),
    "several blocks, boxes and rounds": (790, 800, 1, 1, 16, 16),
    "several blocks in one part": (13, 1100, 64, 64, 2, 2),
    "more queries than keys, in rounds": (900, 520, 1, 1, 16, 16),
    "heads of several chunks": (30, 70, 1, 1, 300, 270),
    "heads that shrink the blocks": (7, 40, 1, 1, 9000, 300),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("route", ROUTES)
def test_routes(device, draw, route, dtype):
    queries, keys, query_heads, _, depth, _ = ROUTES[route]
    if device.is_emulated and queries * keys * query_heads * max(depth, 16) > 2e6:
        pytest.skip("a route of the CPU alone, and slow to emulate")
    arrays = heads(draw, *ROUTES[route], dtype=dtype)
    check(device, draw, *arrays, causal=True)
    check(device, draw, *arrays, mask=draw.values.random((queries, keys)) < 0.5)


def test_long_and_short_sequences_end_to_end(cpu, draw):
    lengths = np.array([3, 0, 600, 1, 40], np.uint16)
    for causal in False, True:
        check(cpu, draw, *heads(draw, 644, 644, 2, 1), lengths=lengths, causal=causal)


@pytest.mark.parametrize(
    "shape", [(1, 3000, 8, 4), (13, 3000, 2, 2), (200, 200, 3, 3), (700, 700, 1, 1)], ids=lambda shape: str(shape)
)
def test_bits_do_not_depend_on_how_boxes_are_shared_out(cpu, draw, set_threads, shape):
    arrays, found = heads(draw, *shape), set()
    for threads in 1, 2, 16:
        set_threads(threads)
        y = cpu.attention(*arrays, causal=True)
        gradients = ndnn.grad.attention(y, *arrays, causal=True)
        found.add(b"".join(array.tobytes() for array in (y, *vars(gradients).values())))
    assert len(found) == 1


@pytest.mark.parametrize(("queries", "samples"), [(1, 1), (5, 64)])
def test_the_mean_of_many_equal_values(device, queries, samples):
    """With many samples, one task takes all the keys."""
    keys = 20_000 if device.is_emulated else 100_000
    samples = 1 if device.is_emulated else samples
    tokens = device.put(np.full((keys, 1, 1), 0.7, np.float32))
    tokens = np.broadcast_to(tokens, (samples, keys, 1, 1)) if device.is_cpu else tokens[None]
    query = device.put(np.ones((len(tokens), queries, 1, 1), np.float32))
    assert_close(device.get(ndnn.attention(query, tokens, tokens)), np.full(query.shape, np.float32(0.7)))


def test_slabs_of_keys_whose_scores_rise_and_fall(cpu, draw):
    query, key, value = heads(draw, 1, 20_000, 64, 64, depth=1, width=2)
    key += 6 * np.sin(np.arange(20_000, dtype=np.float32) / 5000)[:, None, None]
    check(cpu, draw, query, key, value)


def test_a_value_s_gradient_over_many_queries(device):
    queries = 20_000 if device.is_emulated else 500_000
    dy, tokens = np.full((queries, 1, 1), 0.7, np.float32), np.ones((3, 1, 1), np.float32)
    gradients = device.call(ndnn.grad.attention, dy, dy, tokens, tokens, wrt="value")
    assert_close(gradients.value, np.full((3, 1, 1), dy.sum(dtype=float) / 3))


@pytest.mark.parametrize("size", [10, 1000, 1e7])
@pytest.mark.parametrize("queries", [1, 40])
def test_the_bound_grows_with_the_largest_score(device, draw, size, queries):
    query, key, value = heads(draw, queries, 300, depth=64)
    expected, stats = reference.attention(query, key, value, scale=size / 8, return_stats=True)
    y = device.attention(query, key, value, scale=size / 8)
    assert_close(y, expected, BOUNDS[np.float32] * stats.max.max() / 10, magnitude=np.abs(value).max())
    gradients = device.call(ndnn.grad.attention, y, query, key, value, scale=size / 8)
    assert all(np.isfinite(array).all() for array in vars(gradients).values())


@pytest.mark.parametrize("empty", ["queries", "keys", "query_heads", "depth", "width"])
def test_an_empty_axis(device, draw, empty):
    arrays = heads(draw, **{"queries": 3, "keys": 4, empty: 0})
    Case("attention", dict(zip(FIELDS, arrays, strict=True))).check(device)
    dy = draw.array((*arrays[0].shape[:-1], arrays[2].shape[-1]))
    Case("grad.attention", dict(zip(FIELDS, arrays, strict=True), dy=dy)).check(device)


VIEWS = {
    "slices of one projection": lambda put, array: put(np.stack([array * np.nan, array], -3))[..., 1, :, :],
    "the filled part of a cache": lambda put, array: put(np.concatenate([array, array * np.nan], 1))[:, :30],
    "heads before tokens": lambda put, array: put(array.swapaxes(1, 2).copy()).transpose(0, 2, 1, 3),
    "reversed": lambda put, array: put(array[::-1, ::-1, ::-1].copy())[::-1, ::-1, ::-1],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("queries", [1, 30])
def test_views_are_read_in_place(device, draw, view, queries):
    arrays, mask = heads(draw, 30, 30, 4, 2, leading=(2,)), draw.values.random((30, 2)) < 0.8
    query, key, value = (VIEWS[view](device.put, array) for array in arrays)
    backend, _ = _arrays.take_input(device.put(np.zeros(1)))
    with mock.patch.object(backend, "dense", lambda *_: pytest.fail("a view was copied")):
        y = ndnn.attention(query[:, :queries], key, value, mask=device.put(mask).T[:, None, None])
    assert_close(device.get(y), reference.attention(arrays[0][:, :queries], *arrays[1:], mask=mask.T[:, None, None]))


@pytest.mark.parametrize("dtype", [bool, np.float16, ">f4", np.float64, np.longdouble])
def test_a_broadcast_mask_is_never_filled_out(cpu, draw, dtype):
    query, key, value = heads(draw, 2000, 2000, 1, 1, depth=1, width=1)
    row = (draw.values.random(2000) < 0.5).astype(dtype)
    tracemalloc.start()
    y = ndnn.attention(query, key, value, mask=np.broadcast_to(row, (1, 2000, 2000)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2000 * 2000 / 4 + ndnn.get_num_threads() * 2**18
    assert_close(y[:50], reference.attention(query[:50], key, value, mask=row), magnitude=1)


@linux_only
@unsanitized
def test_16_000_tokens_take_under_100_mb_forward_and_backward():
    script = """
        import re, numpy as np, ndnn
        query, key, value, dy = np.random.default_rng(0).standard_normal((4, 16_000, 1, 32), np.float32)
        result = ndnn.attention(query, key, value, causal=True, return_stats=True)
        gradients = ndnn.grad.attention(dy, query, key, value, causal=True, result=result)
        assert np.allclose(gradients.value.sum(0), dy.sum(0), atol=0.01)  # each query's weights add up to 1
        print(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1])
    """
    assert int(python(script)) * 1024 < 100e6  # of the whole process; the scores alone would take 1 GB


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"mask": np.ones(5, int)}, TypeError, r"mask\.astype\(bool\)"),
        ({"key": np.ones((5, 2, 4), np.float32)}, TypeError, "key has type float32; expected float64"),
        ({"query": np.ones((5, 3, 4))}, ValueError, r"divisor of query's 3.*swapaxes"),
        ({"lengths": [2, 2]}, ValueError, "lengths add up to 4"),
        ({"lengths": [6, -1]}, ValueError, "lengths has -1"),
        ({"lengths": [5], "mask": True}, ValueError, "mask is given with lengths"),
        ({"lengths": [5], "query": np.ones((4, 2, 4))}, ValueError, "4 in query and 5 in key"),
    ],
)
def test_errors_say_what_to_pass(changes, error, message):
    with pytest.raises(error, match=message):
        ndnn.attention(**dict.fromkeys(FIELDS, np.ones((5, 2, 4))) | changes)


def test_the_gradient_refuses_other_statistics():
    ones = np.ones((5, 2, 4))
    with pytest.raises(TypeError, match=r"result\[1\] is a Stats"):
        ndnn.grad.attention(ones, ones, ones, ones, result=ndnn.layer_norm(ones, return_stats=True))
    stats = ndnn.attention(ones[1:], ones, ones, return_stats=True)[1]
    with pytest.raises(ValueError, match=r"result\[1\]\.max has shape"):
        ndnn.grad.attention(ones, ones, ones, ones, result=(ones, stats))
