"""OpenVINO, which also reuses its output."""

from __future__ import annotations

import openvino as ov

from ..cases import Case
from ..data import Data
from . import Call, threads
from .onnx_model import onnx_model


def build(case: Case, d: Data) -> Call:
    if case.dtype == "float64":  # it would compute in float32
        raise NotImplementedError
    core = ov.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads()}
    request = core.compile_model(core.read_model(onnx_model(case, d)), "CPU", settings).create_infer_request()
    return lambda: request.infer(d.x, share_inputs=True, share_outputs=True)[0]
