"""ONNX Runtime."""

from __future__ import annotations

import onnxruntime as ort

from ..workload import Workload
from . import Call, threads
from .onnx_model import onnx_model


def build(w: Workload) -> Call:
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads(), 3
    # It would move a cubic to channels last, where its kernel refuses to shrink.
    is_shrinking_cubic = w.case.args.get("mode") == "cubic" and w.case.args["factor"] < 1
    disabled = (
        ["TransposeOptimizer", "TransposeOptimizer_CPUExecutionProvider"]
        if is_shrinking_cubic and "antialias" not in w.case.args
        else []
    )
    try:
        session = ort.InferenceSession(onnx_model(w), options, ["CPUExecutionProvider"], disabled_optimizers=disabled)
    except ort.capi.onnxruntime_pybind11_state.NotImplemented as error:
        raise NotImplementedError from error
    x = w.x
    return lambda: session.run(None, {"x": x})[0]
