"""ncnn, the peer that has Winograd convolutions. It takes one image at a time."""

from __future__ import annotations

import tempfile
from pathlib import Path

import ncnn
import numpy as np

from ..cases import Case
from ..data import Array, Data
from ..graph import Node, nodes
from . import Call, threads


def _model(graph: list[Node]) -> tuple[str, bytes]:
    """The contents of ncnn's two model files."""
    uses = [sum(node.inputs.count(i) for node in graph) for i in range(len(graph) + 1)]
    lines, blob, free = ["Input x 0 1 v0"], b"", {}
    for i, (op, inputs, a) in enumerate(graph):
        free[i] = [f"v{i}"] if uses[i] < 2 else [f"v{i}a", f"v{i}b"]
        if uses[i] == 2:
            lines.append(f"Split s{i} 1 2 v{i} v{i}a v{i}b")
        relu_follows = i + 1 < len(graph) and graph[i + 1].op == "relu"
        if op == "conv":
            w = a["weight"]
            kind = "ConvolutionDepthWise" if a["groups"] > 1 else "Convolution"
            rest = f"0={len(w)} 1={w.shape[2]} 2={a['dilation']} 3={a['stride']} 4={a['pad']} 5=1 6={w.size}"
            rest += f" 7={a['groups']}" * (a["groups"] > 1) + " 9=1" * relu_follows
            blob += bytes(4) + w.tobytes() + a["bias"].tobytes()
        elif op == "fc":
            kind, rest = "InnerProduct", f"0={len(a['bias'])} 1=1 2={a['weight'].size}"
            blob += bytes(4) + a["weight"].T.tobytes() + a["bias"].tobytes()
        elif op == "max_pool":
            kind, rest = "Pooling", f"0=0 1={a['k']} 2={a['stride']} 3={a['pad']} 5=1"
        elif op == "relu":
            kind, rest = "Noop" if graph[i - 1].op == "conv" else "ReLU", ""
        else:
            kind, rest = {"add": ("BinaryOp", "0=0"), "adaptive_avg_pool": ("Pooling", "0=1 4=1")}.get(
                op, ("Flatten", "")
            )
        lines.append(f"{kind} n{i} {len(inputs)} 1 {' '.join(free[j].pop() for j in inputs)} v{i + 1} {rest}")
    header = ["7767517", f"{len(lines)} {len(graph) + 1 + 2 * uses.count(2)}"]
    return "\n".join(header + lines) + "\n", blob


def build(case: Case, d: Data) -> Call:
    if case.op not in ("conv", "block", "resnet18") or case.dtype != "float32" or case.channels_last:
        raise NotImplementedError
    if d.x.ndim != 4 or case.group == "unprepared":
        raise NotImplementedError
    graph = nodes(case, d)
    text, blob = _model(graph)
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
            return np.array(extractor.extract(f"v{len(graph)}")[1], copy=False)

    def batch() -> Array:  # into one buffer: keeping each image's result costs ncnn page faults
        for i, image in enumerate(d.x):
            out[i] = one(image)
        return out

    out = np.empty((len(d.x), *one(d.x[0]).shape), np.float32)
    return batch if len(d.x) > 1 else lambda: one(d.x[0])[None]
