"""OpenVINO, which also reuses its output."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import openvino as ov
from openvino import opset11

from ..workload import Workload
from . import Call, require_plain_inference, threads
from .onnx_attention import Model, fastest_form, has_attention
from .onnx_model import onnx_model

_FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32"}


def _antialiased_resize(w: Workload) -> Any:
    """It has Pillow's filters, but does not read ONNX's `antialias` as those."""
    require_plain_inference(w)
    options, x = w.nodes[0].options, opset11.parameter(w.x.shape, w.x.dtype)
    sizes, axes = np.array(options["output_size"]), np.array([1, 2] if w.case.channels_last else [2, 3])
    y = opset11.interpolate(x, sizes, f"bi{options['mode']}_pillow", "sizes", cube_coeff=-0.5, axes=axes)
    return ov.Model([y], [x])


def _request(core: Any, model: Any, precision: dict[str, str]) -> Any:
    settings = {**precision, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads()}
    return core.compile_model(model, "CPU", settings).create_infer_request()


def _load(precision: dict[str, str], model: Model) -> Call:
    core = ov.Core()
    request, feeds, finish = _request(core, core.read_model(model.serialized), precision), model.feeds, model.finish
    return lambda: finish(request.infer(feeds, share_inputs=True, share_outputs=True)[0])


def _build(w: Workload, precision: dict[str, str]) -> Call:
    if w.case.dtype == "float64":  # it would compute in float32
        raise NotImplementedError
    if has_attention(w):
        return fastest_form(w, ("standard", "plain"), partial(_load, precision))
    core = ov.Core()
    model = _antialiased_resize(w) if "antialias" in w.case.args else core.read_model(onnx_model(w))
    request, x = _request(core, model, precision), w.x
    return lambda: request.infer(x, share_inputs=True, share_outputs=True)[0]


def build(w: Workload) -> Call:
    return _build(w, _FLOAT32)


def build_default(w: Workload) -> Call:
    if not w.case.is_fast:
        raise NotImplementedError
    return _build(w, {})
