"""ONNX Runtime."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from ..workload import Workload
from . import Call, threads
from .onnx_attention import Model, fastest_form, has_attention
from .onnx_model import onnx_model

_FORMS = "multi_head", "grouped", "standard"


def _session(model: bytes, disabled: Sequence[str] = ()) -> Any:
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads(), 3
    try:
        return ort.InferenceSession(model, options, ["CPUExecutionProvider"], disabled_optimizers=disabled)
    except ort.capi.onnxruntime_pybind11_state.NotImplemented as error:
        raise NotImplementedError from error


def _load(model: Model) -> Call:
    session, feeds, finish = _session(model.serialized), model.feeds, model.finish
    return lambda: finish(session.run(None, feeds)[0])


def _load_in_int8(model: Model) -> Call:
    """By its dynamic quantisation, as the int8 models on Hugging Face are made."""
    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)  # it advises a preparation, which changes nothing in such a model
    with tempfile.TemporaryDirectory() as folder:
        path, types = Path(folder, "int8.onnx"), {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(onnx.load_from_string(model.serialized), path, ["MatMul"], True, extra_options=types)
        return _load(model._replace(serialized=path.read_bytes()))


def build_int8(w: Workload) -> Call:
    if w.case.op != "minilm":
        raise NotImplementedError
    return fastest_form(w, _FORMS, _load_in_int8)


def build(w: Workload) -> Call:
    if has_attention(w):
        return fastest_form(w, _FORMS, _load)
    # It would move a cubic to channels last, where its kernel refuses to shrink.
    is_shrinking_cubic = w.case.args.get("mode") == "cubic" and w.case.args["factor"] < 1
    disabled = (
        ["TransposeOptimizer", "TransposeOptimizer_CPUExecutionProvider"]
        if is_shrinking_cubic and "antialias" not in w.case.args
        else []
    )
    session, x = _session(onnx_model(w), disabled), w.x
    return lambda: session.run(None, {"x": x})[0]
