"""ndnn's functions and prepared layers."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import ndnn

from ..cases import Mode
from ..programs import Tape, has_layer, in_fast_precision, inference
from ..workload import Workload
from . import Call, Program


def uses_layers(w: Workload) -> bool:
    return w.case.mode is Mode.FORWARD and w.case.group != "unprepared" and any(map(has_layer, w.nodes))


def program(w: Workload, prepared: bool, library: Any = ndnn) -> Program:
    channels_last = w.case.channels_last or w.last_inside
    tape = Tape(library, w.nodes, channels_last)
    if w.case.mode is Mode.GRADIENT:
        return lambda x, dy: partial(tape.gradients, tape.forward(x), dy)
    if w.case.mode is Mode.TRAINING:
        return lambda x, dy: lambda: tape.train(x.transpose(0, 2, 3, 1), dy)
    forward = inference(library, w.nodes, channels_last, prepared)

    def network(x: Any) -> Any:
        y = forward(x.transpose(0, 2, 3, 1))
        return y.transpose(0, 3, 1, 2).copy() if y.ndim == 4 else y

    return lambda x, _: partial(network if w.last_inside else forward, x)


def in_its_precision(w: Workload) -> Workload:
    if not w.case.is_fast:
        return w
    if w.case.mode is Mode.TRAINING:  # a step changes the parameters, which `build_float32` must find as they were
        w = w.converted(np.copy)
    return w._replace(nodes=list(map(in_fast_precision, w.nodes)))


def build_function(w: Workload) -> Call:
    if uses_layers(w) and (w.last_inside or w.nodes[0].op in ("ResNet", "example")):  # nobody runs a network unprepared
        raise NotImplementedError
    return program(in_its_precision(w), prepared=False)(w.x, w.dy)


def build_layer(w: Workload) -> Call:
    if not uses_layers(w):
        raise NotImplementedError
    return program(in_its_precision(w), prepared=True)(w.x, w.dy)


def build_float32(w: Workload) -> Call:
    """A case of fast precision, at full precision."""
    if not w.case.is_fast:
        raise NotImplementedError
    return program(w, prepared=uses_layers(w))(w.x, w.dy)
