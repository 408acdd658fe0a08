"""Each contender's way from a NumPy array to a NumPy array.

A builder does everything that can be done once (folding, packing, compiling) and returns the call to time. It raises
NotImplementedError where the contender has no way to run the case.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from ..cases import Mode
from ..workload import Workload

Call = Callable[[], Any]  # gives the result, or a list of gradients
Program = Callable[[Any, Any], Call]  # takes `x` and `dy`


class Contender(NamedTuple):
    distribution: str  # contenders of one distribution share a process
    module: str
    builder: str = "build"

    def build(self, workload: Workload) -> Call:
        return getattr(importlib.import_module(f"{__name__}.{self.module}"), self.builder)(workload)


OURS = {
    "layer": Contender("ndnn", "ours", "build_layer"),
    "function": Contender("ndnn", "ours", "build_function"),
}
# At full precision.
PEERS = {
    "torch": Contender("torch", "torch_eager"),
    "torch-cl": Contender("torch", "torch_eager", "build_channels_last"),
    "ort": Contender("onnxruntime", "ort_session"),
    "openvino": Contender("openvino", "openvino_request"),
    "ncnn": Contender("ncnn", "ncnn_net"),
    "paddle": Contender("paddlepaddle", "paddle_eager"),
    "numpy": Contender("numpy", "numpy_ops"),
}
# These are listed beside their errors, and count in no ratio.
ROUNDED = {"ort-int8": Contender("onnxruntime", "ort_session", "build_int8")}
# These run only beside ndnn in fast precision. OpenVINO's default is bfloat16, on a CPU that has it.
FAST_RIVALS = {
    "float32": Contender("ndnn", "ours", "build_float32"),
    "openvino-default": Contender("openvino", "openvino_request", "build_default"),
}
CONTENDERS = OURS | PEERS | ROUNDED | FAST_RIVALS

# ONNX Runtime and ncnn have no such switch, and keep the best that the CPU has.
_HOLD_TO_AVX2 = {
    "NDNN_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}


def drop_blas_settings() -> None:
    """Let the workers' OpenBLAS suit itself to the CPU. Some machines hold it to an older one, which slows NumPy."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)


def configure(thread_count: int, avx2: bool) -> None:
    """Set the environment that workers inherit."""
    os.environ.update({f"{pool}_NUM_THREADS": str(thread_count) for pool in ("OMP", "MKL", "OPENBLAS")})
    if avx2:
        os.environ.update(_HOLD_TO_AVX2)


def require_plain_inference(workload: Workload) -> None:
    """Gradients, training, views and integer images are timed against PyTorch alone."""
    case = workload.case
    if case.mode is not Mode.FORWARD or case.view or case.dtype != case.float_type:
        raise NotImplementedError


def threads() -> int:
    return int(os.environ["OMP_NUM_THREADS"])
