"""Fast neural-network kernels on NumPy and CuPy arrays."""

import importlib as _importlib

from ._core import arrays as _arrays  # noqa: F401 (it chooses the instruction set, or refuses NDNN_ISA)
from ._core.epilogue import NAMED as _ACTIVATIONS
from ._core.gil import require_gil as _require_gil
from ._core.layers import keep_pickles_loading as _keep_pickles_loading
from ._cpu.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

# A program loads only the families that it uses. __init__.pyi has the same names, for type checkers.
_FAMILIES = {
    "_core.conv_bn": ["ConvBN"],
    "_ops.activation": ["activate"],
    "_ops.adamw": ["adamw_step"],
    "_ops.attention.forward": ["attention"],
    "_ops.block.forward": ["ResNetBasicBlock", "resnet_basic_block"],
    "_ops.block.training": ["resnet_basic_block_training"],
    "_ops.conv.forward": ["Conv", "conv"],
    "_ops.conv.transposed": ["ConvTranspose", "conv_transpose"],
    "_ops.fc": ["FC", "fc", "pad_weights"],
    "_ops.norm.layer": ["layer_norm", "rms_norm"],
    "_ops.norm.prelu": ["prelu"],
    "_ops.norm.forward": ["affine_channel", "batch_norm", "batch_norm_training", "group_norm", "instance_norm"],
    "_ops.pool.paddle": ["max_pool2d_with_index", "pool2d", "pool3d"],
    "_ops.pool.forward": ["adaptive_avg_pool", "adaptive_max_pool", "avg_pool", "max_pool"],
    "_ops.resize": ["resize"],
    "_ops.softmax": ["log_softmax", "softmax"],
}
_HOMES = {name: family for family, names in _FAMILIES.items() for name in names}
_SUBMODULES = "grad", "models"
_OPTIONAL_SUBMODULES = ("autograd",)  # not in __all__, so that `from ndnn import *` needs no extra

__all__ = ["get_num_threads", "set_num_threads"]
__all__ += [*_HOMES, *_SUBMODULES]


def __getattr__(name: str) -> object:
    if name in _SUBMODULES or name in _OPTIONAL_SUBMODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        advice = f". Use ndnn.activate(x, {name!r})" if name in _ACTIVATIONS else ""
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{advice}")
    globals()[name] = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_require_gil()
_keep_pickles_loading(__getattr__)
