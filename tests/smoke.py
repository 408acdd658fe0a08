"""Every family of kernels against the reference, with NumPy alone and quick enough for an emulator.

`python tests/smoke.py` checks whichever ndnn is installed. scripts/check and cibuildwheel run it.
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).with_name("support")))

import ndnn
import reference
from accuracy import BOUNDS, FLOATS, assert_close, assert_matches


def check(dtype):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape).astype(dtype)

    def compare(name, x, *arguments, layer=None, **options):
        expected = getattr(reference, name)(x, *arguments, **options)
        assert_matches(getattr(ndnn, name)(x, *arguments, **options), expected, dtype)
        if layer:
            assert_matches(layer(*arguments, **options)(x), expected, dtype)

    for activation in reference.ACTIVATIONS:
        compare("activate", 3 * normal(131), activation, residual=normal(131))
    for axis in (0, 1):
        compare("softmax", normal(43, 43), axis)
        compare("log_softmax", normal(43, 10), axis)
        compare("layer_norm", normal(43, 43), normal(43), normal(43), axis=axis)
    for rows in (1, 37):
        for weight in (normal(70, 83), normal(83, 70).T):
            compare("fc", normal(rows, 70), weight, normal(83), activation="relu", layer=ndnn.FC)
    for data_format, x in [("NCHW", normal(2, 36, 19, 21)), ("NHWC", normal(2, 19, 21, 36))]:
        layout = {"data_format": data_format}
        for kernel, stride, groups in [(3, 1, 1), (3, 2, 1), (1, 1, 1), (5, 1, 12), (3, 1, 36)]:
            weight = normal(36, 36 // groups, kernel, kernel)
            compare("conv", x, weight, normal(36), stride=stride, padding=1, groups=groups, layer=ndnn.Conv, **layout)
        compare("conv", x, normal(36, 36, 3, 3), activation="silu", layer=ndnn.Conv, **layout)
        compare("conv", np.asfortranarray(x), normal(36, 36, 3, 3), padding=2, padding_mode="reflect", **layout)
        compare("conv_transpose", x, normal(36, 8, 3, 3), stride=2, layer=ndnn.ConvTranspose, **layout)
        for groups in (1, 36):
            arguments, options = (normal(*x.shape), x, normal(36, 36 // groups, 3, 3)), {"padding": 1, "groups": groups}
            found, expected = (each.grad.conv(*arguments, **options, **layout) for each in (ndnn, reference))
            assert_matches(found.x, expected.x, dtype)
            assert_close(found.weight, expected.weight, BOUNDS[dtype])
        pixels = (abs(x) * 50).astype(np.uint8)
        np.testing.assert_array_equal(ndnn.max_pool(pixels, 2, **layout), reference.max_pool(pixels, 2, **layout))
        compare("max_pool", x, 3, 2, 1, **layout)
        compare("max_pool", x, 2, return_indices=True, **layout)
        compare("avg_pool", x, 3, 1, 1, **layout)
        compare("adaptive_avg_pool", x, 1, **layout)
        compare("adaptive_max_pool", x, 4, **layout)
        compare("resize", x, (30, 11), **layout)
        for name, window in [("max_pool", (3, 1, 1)), ("avg_pool", (3, 1, 1))]:
            expected = getattr(reference.grad, name)(x, x, *window, **layout)
            assert_matches(getattr(ndnn.grad, name)(x, x, *window, **layout), expected, dtype)
        compare("affine_channel", x, normal(2, 36), normal(36), activation="gelu", residual=x, **layout)
        compare("instance_norm", x, normal(36), normal(36), return_stats=True, **layout)
        compare("group_norm", x, 4, normal(36), normal(36), return_stats=True, **layout)
        dy = normal(*x.shape)
        dx = ndnn.grad.group_norm(dy, x, 4, **layout).x
        assert_matches(dx, reference.grad.group_norm(dy, x, 4, **layout).x, dtype)
        compare("batch_norm_training", x, normal(36), normal(36) ** 2, activation="relu", **layout)


if __name__ == "__main__":
    for dtype in FLOATS:
        check(dtype)
    print(f"smoke test passed: {ndnn.__file__}, NumPy {np.__version__}")
