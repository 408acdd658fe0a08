"""The accuracy that ndnn promises, as assertions."""

from types import SimpleNamespace

import numpy as np

BOUNDS = {np.float16: 1e-3, np.float32: 1e-5, np.float64: 1e-12}
FLOATS = tuple(BOUNDS)
FAST_BOUND, FAST_BLOCK_BOUND, FAST_MODEL_BOUND = 3e-3, 5e-3, 1e-2  # in fast precision, for float16 and float32


def assert_close(actual, expected, bound=None, magnitude=0.0):
    """NaN and infinities are where `expected` has them, and the rest is within `bound` of its largest magnitude.

    `bound` is by default that of the type of `actual`. `magnitude` is a floor, for sums whose terms cancel.
    """
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    with np.errstate(over="ignore"):
        rounded = expected.astype(actual.dtype)
    finite = np.isfinite(rounded)
    if not finite.all():
        np.testing.assert_array_equal(actual[~finite], rounded[~finite])
        actual, expected = actual[finite], expected[finite]
    bound = BOUNDS[actual.dtype.type] if bound is None else bound
    error = np.abs(actual - expected).max(initial=0)
    largest = np.abs(expected).max(initial=max(magnitude, np.finfo(actual.dtype).tiny))
    assert error <= bound * largest, f"an error of {error:.3g} in a result that reaches {largest:.3g}"


def assert_matches(actual, expected, dtype, bound=None, magnitude=0.0, activation_input=0.0):
    """As `assert_close`, for the whole result of a call on data of `dtype`: records, indices and types too.

    `activation_input` is a further floor for the main result alone, which is the first of a tuple.
    """
    if expected is None:
        assert actual is None
    elif isinstance(expected, tuple):
        for place, pair in enumerate(zip(actual, expected, strict=True)):
            assert_matches(*pair, dtype, bound, magnitude, 0.0 if place else activation_input)
    elif isinstance(expected, SimpleNamespace):
        for field, value in vars(expected).items():
            is_statistic = field not in ("input", "output") and not isinstance(value, SimpleNamespace)
            field_type = np.promote_types(dtype, np.float32) if is_statistic else dtype
            assert_matches(getattr(actual, field), value, field_type, bound, magnitude)
    elif expected.dtype.kind == "i":
        assert actual.dtype == np.int32
        assert_close(actual.astype(np.float64), expected, bound=0)
    else:
        assert actual.dtype == dtype
        # Random terms can cancel by luck in each of a few results, but hardly in each of many.
        assert_close(
            actual, expected, bound, max(magnitude if expected.size < 32 else magnitude / 10, activation_input)
        )
