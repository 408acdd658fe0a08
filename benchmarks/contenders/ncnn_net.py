"""ncnn, the peer that has Winograd convolutions. It takes one image at a time."""

from __future__ import annotations

import tempfile
from pathlib import Path

import ncnn
import numpy as np

from ..graph import INPUT, Array, Node
from ..workload import Workload
from . import Call, require_plain_inference, threads

_SERVED = ("conv", "real_conv", "block", "resnet18", "real_resnet18", "resnet50")
_FLOAT32_TAG = bytes(4)  # comes before a weight


def _layer(node: Node, relu: bool) -> tuple[str, str, bytes]:
    """ncnn's name for the node, its numbered parameters, and its weights."""
    options, weight = node.options, node.arrays.get("weight", np.empty(0))
    if node.op == "max_pool":
        return "Pooling", "0=0 1={kernel_size} 2={stride} 3={padding} 5=1".format(**options), b""
    if node.op == "adaptive_avg_pool":
        return "Pooling", "0=1 4=1", b""
    bias = node.arrays["bias"].tobytes() if "bias" in node.arrays else b""
    if node.op == "fc":
        return "InnerProduct", f"0={weight.shape[1]} 1=1 2={weight.size}", _FLOAT32_TAG + weight.T.tobytes() + bias
    if "padding_mode" in options or options.get("activation", "relu") != "relu":
        raise NotImplementedError
    rest = f"0={len(weight)} 1={weight.shape[2]} 5={int(bool(bias))} 6={weight.size} 9={int(relu)} "
    rest += "2={dilation} 3={stride} 4={padding}".format(**options)
    blob = _FLOAT32_TAG + weight.tobytes() + bias
    if options["groups"] > 1:
        return "ConvolutionDepthWise", f"{rest} 7={options['groups']}", blob
    return "Convolution", rest, blob


def _model(nodes: list[Node]) -> tuple[str, bytes]:
    """The contents of ncnn's two model files. A value that is read twice must be split first."""
    reads = [value for node in nodes for value in (node.x, *node.others.values())]
    lines: list[str] = []
    blobs, unread = [], {}

    def emit(kind: str, inputs: list[str], outputs: list[str], rest: str = "") -> None:
        lines.append(" ".join([kind, f"n{len(lines)}", str(len(inputs)), str(len(outputs)), *inputs, *outputs, rest]))

    def offer(value: int) -> None:
        unread[value] = [f"v{value}"]
        if reads.count(value) == 2:
            unread[value] = [f"v{value}a", f"v{value}b"]
            emit("Split", [f"v{value}"], unread[value])

    emit("Input", [], [f"v{INPUT}"])
    offer(INPUT)
    for value, node in enumerate(nodes, 1):
        name, residual = f"v{value}", node.others.get("residual")
        kind, rest, blob = _layer(node, relu="activation" in node.options and residual is None)
        emit(kind, [unread[node.x].pop()], [name if residual is None else f"{name}x"], rest)
        if residual is not None:
            emit("BinaryOp", [f"{name}x", unread[residual].pop()], [f"{name}y"], "0=0")
            emit("ReLU", [f"{name}y"], [name])
        blobs.append(blob)
        offer(value)
    splits = sum(line.startswith("Split") for line in lines)
    return "\n".join(["7767517", f"{len(lines)} {len(lines) + splits}", *lines]) + "\n", b"".join(blobs)


def build(w: Workload) -> Call:
    require_plain_inference(w)
    case, x = w.case, w.x
    if case.op not in _SERVED or case.dtype != "float32" or case.channels_last:
        raise NotImplementedError
    if x.ndim != 4 or case.group == "unprepared":
        raise NotImplementedError
    text, blob = _model(w.nodes)
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = threads(), False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = net.opt.use_bf16_storage = False
    with tempfile.TemporaryDirectory() as folder:
        param, weights = Path(folder, "param"), Path(folder, "bin")
        param.write_text(text)
        weights.write_bytes(blob)
        net.load_param(str(param))
        net.load_model(str(weights))

    def one(image: Array) -> Array:
        with net.create_extractor() as extractor:
            extractor.input("v0", ncnn.Mat(image))
            return np.array(extractor.extract(f"v{len(w.nodes)}")[1], copy=False)

    def batch() -> Array:  # into one buffer: keeping each image's result costs ncnn page faults
        for i, image in enumerate(x):
            out[i] = one(image)
        return out

    out = np.empty((len(x), *one(x[0]).shape), np.float32)
    return batch if len(x) > 1 else lambda: one(x[0])[None]
