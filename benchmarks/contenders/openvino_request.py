"""OpenVINO, which also reuses its output."""

from __future__ import annotations

import openvino as ov

from ..workload import Workload
from . import Call, threads
from .onnx_model import onnx_model


def build(w: Workload) -> Call:
    if w.case.dtype == "float64":  # it would compute in float32
        raise NotImplementedError
    model, core = onnx_model(w), ov.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads()}
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    x = w.x
    return lambda: request.infer(x, share_inputs=True, share_outputs=True)[0]
