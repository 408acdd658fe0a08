"""Attention and transformers as ONNX models. A runtime tries each way to write attention, and keeps its fastest."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from ..graph import Array, Node, padded_places
from ..workload import Workload
from . import Call, require_plain_inference
from .onnx_model import Writer

_OPSET, _IR_VERSION = 23, 11  # the first with Attention
_MICROSOFT = "com.microsoft"
_TRIAL_SECONDS = 0.04


class Model(NamedTuple):
    serialized: bytes
    feeds: dict[str, Array]
    finish: Callable[[Array], Array]  # views the output in the case's layout


class _Operand(NamedTuple):
    """A query, key or value of (batch, tokens, heads, size)."""

    source: str | Array  # a value of (batch, tokens, heads * size), or an array to feed in whichever layout suits
    shape: tuple[int, ...]


class _AttentionWriter(Writer):
    def __init__(self, dtype: Any, form: str) -> None:
        super().__init__(dtype)
        self.feeds: dict[str, Array] = {}
        self.gives_heads_first = False
        self._form = form

    def feed(self, array: Array) -> str:
        name = f"input{len(self.feeds)}"
        self.feeds[name] = np.ascontiguousarray(array)
        return name

    def _tokens_first(self, operand: _Operand) -> str:
        source = operand.source
        return source if isinstance(source, str) else self.feed(source.reshape(*operand.shape[:2], -1))

    def _heads_first(self, operand: _Operand) -> str:
        if not isinstance(operand.source, str):
            return self.feed(operand.source.swapaxes(1, 2))
        return self.emit("Transpose", self.emit("Reshape", operand.source, np.array(operand.shape)), perm=[0, 2, 1, 3])

    def _bias(self, seen: Array) -> Array:
        return np.where(seen, 0, np.finfo(self._dtype).min).astype(self._dtype)

    def attend(self, query: _Operand, key: _Operand, value: _Operand, node: Node, seen: Array | None = None) -> str:
        """The result is (batch, tokens, heads * size), unless it `gives_heads_first`. `seen` is (batch, keys)."""
        (batch, queries, heads, size), (_, keys, key_heads, _) = query.shape, key.shape
        past = [
            self.feed(node.arrays[name].swapaxes(1, 2)) for name in ("past_key", "past_value") if name in node.arrays
        ]
        causal = node.options["causal"] and queries > 1
        if (causal and (past or queries != keys)) or (heads != key_heads and self._form not in ("standard", "grouped")):
            raise NotImplementedError
        present = [f"present{len(self.nodes)}{part}" for part in "kv"]
        if self._form == "multi_head":
            inputs = [*map(self._tokens_first, (query, key, value)), "", "" if seen is None else seen.astype(np.int32)]
            attributes = {"domain": _MICROSOFT, "num_heads": heads, "unidirectional": causal}
            return self.emit("MultiHeadAttention", *inputs, "", *past, more_outputs=present * bool(past), **attributes)
        if self._form == "grouped":
            if not causal:  # it always is
                raise NotImplementedError
            lengths = np.full(batch, keys - 1, np.int32), np.array(keys, np.int32)
            inputs = [*map(self._tokens_first, (query, key, value)), "", "", *lengths]
            attributes = {"domain": _MICROSOFT, "num_heads": heads, "kv_num_heads": key_heads}
            return self.emit("GroupQueryAttention", *inputs, more_outputs=present, **attributes)

        q, k, v = map(self._heads_first, (query, key, value))
        if past:
            k, v = self.emit("Concat", past[0], k, axis=2), self.emit("Concat", past[1], v, axis=2)
        mask = [] if seen is None else [self._bias(seen[:, None, None].repeat(queries, 2))]
        if self._form == "standard":
            y = self.emit("Attention", q, k, v, *mask, is_causal=causal)
        else:
            scores = self.emit("MatMul", q, self.emit("Transpose", k, perm=[0, 1, 3, 2]))
            scores = self.emit("Mul", scores, np.array(size**-0.5, self._dtype))
            for bias in mask + [self._bias(np.tri(keys, dtype=bool))[None, None]] * causal:
                scores = self.emit("Add", scores, bias)
            y = self.emit("MatMul", self.emit("Softmax", scores, axis=-1), v)
        if node.op == "attention":
            self.gives_heads_first = True
            return y
        return self.emit("Reshape", self.emit("Transpose", y, perm=[0, 2, 1, 3]), np.array([batch, queries, -1]))

    def _linear(self, node: Node, x: str, weight: Array, bias: Array | None = None) -> str:
        y = self.emit("MatMul", x, weight)
        return y if bias is None else self.emit("Add", y, bias)

    def _last_token(self, node: Node, x: str) -> str:
        return self.emit("Gather", x, np.array([node.x_shape[1] - 1]), axis=1)

    def _self_attention(self, node: Node, x: str, heads: int, lengths: tuple[int, ...] = (), **_: Any) -> str:
        """Sequences that lie end to end are padded for attention alone, which is less work than a padded model."""
        (batch, tokens, channels), seen = node.shape, None
        if lengths:
            places, seen = padded_places(lengths)
            (batch, tokens), x = places.shape, self.emit("Gather", self.emit("Squeeze", x, np.array([0])), places)
        others = [f"{x}{part}" for part in "kv"]
        parts = [self.emit("Split", x, more_outputs=others, axis=2, num_outputs=3), *others]
        query, key, value = (_Operand(part, (batch, tokens, heads, channels // heads)) for part in parts)
        y = self.attend(query, key, value, node, seen)
        if seen is None:
            return y
        return self.emit("Gather", self.emit("Reshape", y, np.array([-1, channels])), np.flatnonzero(seen)[None])


def _model(w: Workload, form: str) -> Model:
    writer, last = _AttentionWriter(w.x.dtype, form), w.nodes[-1]
    if last.op == "attention":
        query, key, value = (_Operand(array, array.shape) for array in (w.x, *last.arrays.values()))
        y = writer.attend(query, key, value, last)
    else:
        values = [writer.feed(w.x)]
        for node in w.nodes:
            values.append(writer.write(node, values[node.x], {name: values[i] for name, i in node.others.items()}))
        y = values[-1]
    kind = helper.np_dtype_to_tensor_dtype(w.x.dtype)
    inputs = [helper.make_tensor_value_info(name, kind, array.shape) for name, array in writer.feeds.items()]
    outputs = [helper.make_tensor_value_info(y, kind, None)]
    graph = helper.make_graph(writer.nodes, "case", inputs, outputs, writer.constants)
    opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(_MICROSOFT, 1)]
    serialized = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString()
    if writer.gives_heads_first:
        return Model(serialized, writer.feeds, lambda y: y.swapaxes(1, 2))
    return Model(serialized, writer.feeds, lambda y: y.reshape(last.shape))


def has_attention(w: Workload) -> bool:
    return any(node.op.endswith("attention") for node in w.nodes)


def _least_seconds(call: Call) -> float:
    call()
    least, deadline = math.inf, time.perf_counter() + _TRIAL_SECONDS
    while (start := time.perf_counter()) < deadline or least == math.inf:
        call()
        least = min(least, time.perf_counter() - start)
    return least


def fastest_form(w: Workload, forms: tuple[str, ...], load: Callable[[Model], Call]) -> Call:
    """The forms are "plain" (products and a softmax), "standard", "multi_head" and "grouped".

    The last three are ONNX's Attention, and ONNX Runtime's MultiHeadAttention and GroupQueryAttention.
    """
    require_plain_inference(w)

    def timed() -> Iterator[tuple[float, Call]]:
        for form in forms:
            with suppress(NotImplementedError):
                call = load(_model(w, form))
                yield _least_seconds(call), call

    fastest = min(timed(), key=lambda pair: pair[0], default=None)
    if fastest is None:
        raise NotImplementedError
    return fastest[1]
