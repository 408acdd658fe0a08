"""ONNX Runtime."""

from __future__ import annotations

import onnxruntime as ort

from ..cases import Case
from ..data import Data
from . import Call, threads
from .onnx_model import onnx_model


def build(case: Case, d: Data) -> Call:
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads(), 3
    try:
        session = ort.InferenceSession(onnx_model(case, d), options, providers=["CPUExecutionProvider"])
    except ort.capi.onnxruntime_pybind11_state.NotImplemented as error:
        raise NotImplementedError from error
    return lambda: session.run(None, {"x": d.x})[0]
