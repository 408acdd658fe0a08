"""OpenVINO, which also reuses its output."""

from __future__ import annotations

from typing import Any

import numpy as np
import openvino as ov
from openvino import opset11

from ..workload import Workload
from . import Call, require_plain_inference, threads
from .onnx_model import onnx_model


def _antialiased_resize(w: Workload) -> Any:
    """It has Pillow's filters, but does not read ONNX's `antialias` as those."""
    require_plain_inference(w)
    options, x = w.nodes[0].options, opset11.parameter(w.x.shape, w.x.dtype)
    sizes, axes = np.array(options["output_size"]), np.array([1, 2] if w.case.channels_last else [2, 3])
    y = opset11.interpolate(x, sizes, f"bi{options['mode']}_pillow", "sizes", cube_coeff=-0.5, axes=axes)
    return ov.Model([y], [x])


def build(w: Workload) -> Call:
    if w.case.dtype == "float64":  # it would compute in float32
        raise NotImplementedError
    core = ov.Core()
    model = _antialiased_resize(w) if "antialias" in w.case.args else core.read_model(onnx_model(w))
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads()}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    x = w.x
    return lambda: request.infer(x, share_inputs=True, share_outputs=True)[0]
