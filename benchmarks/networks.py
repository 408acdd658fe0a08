"""The networks of examples/. ndnn runs an example's own class, and the others run the nodes that tracing it gives."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

from . import states
from .graph import INPUT, Graph, State

_UNET_WIDTHS = (32, 64, 128, 256)
_STYLE_WIDTH = 32


def import_example(name: str) -> Any:
    """Not imported at the top: a peer's process must not load ndnn's OpenMP."""
    return importlib.import_module(f"examples.{name}")


def _style_transfer_state(g: Graph, thin: int) -> State:
    return import_example("style_transfer").seeded_state(width=_STYLE_WIDTH // thin)


def _unet_state(g: Graph, thin: int) -> State:
    return import_example("unet").seeded_state(widths=[width // thin for width in _UNET_WIDTHS], classes=2)


class Network(NamedTuple):
    example: str
    class_name: str
    seeded_state: Callable[[Graph, int], State]  # the number divides the widths, so that a toy run is quick

    def build(self, state: State, **options: str) -> Any:
        return getattr(import_example(self.example), self.class_name)(state, **options)

    def describe(self, g: Graph, thin: int = 1) -> None:
        from . import tracing  # it imports ndnn

        state = {key: array.astype(g.dtype, copy=False) for key, array in self.seeded_state(g, thin).items()}
        traced = Graph(g.shapes[INPUT], g.dtype, fused=False) if g.fused else g
        with mock.patch.object(import_example(self.example), "ndnn", tracing):
            self.build(state)(tracing.Value(traced, INPUT))
        if g.fused:
            g.add("example", INPUT, state, shape=traced.shapes[-1], build=self.build)
        g.last_inside = True


NETWORKS = {
    "efficientnet_b0": Network("efficientnet", "EfficientNet", states.efficientnet_b0),
    "mobilenet_v3_small": Network("mobilenet", "MobileNetV3", states.mobilenet_v3_small),
    "convnext_atto": Network("convnext", "ConvNeXt", states.convnext_atto),
    "style_transfer": Network("style_transfer", "StyleTransfer", _style_transfer_state),
    "unet": Network("unet", "UNet", _unet_state),  # height and width are multiples of 8
}
