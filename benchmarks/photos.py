"""Real data: a pretrained ResNet-18 on scikit-image's photos. The cost of Winograd's guard depends on the data."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from .graph import Array, Graph, Node, Shape, State
from .programs import Tape
from .resnets import resnet

# Each with the ImageNet class that is nearest to it.
_PHOTOS = {"chelsea": 281, "coffee": 967, "rocket": 657, "astronaut": 518, "camera": 872, "brick": 825}
_MEAN, _STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


class Recorded(NamedTuple):
    """A convolution in a training step. The data is channels first."""

    node: Node
    x: Array
    dy: Array


@cache
def pretrained_state() -> State:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    state = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    return {key: array for key, array in state.items() if not key.endswith("num_batches_tracked")}


def photos(shape: Shape) -> Array:
    """Normalised, and channels first. A batch with more images than there are photos takes ever closer crops."""
    from PIL import Image
    from skimage import data

    batch, _, height, width = shape
    images = []
    for index in range(batch):
        zoom, place = divmod(index, len(_PHOTOS))
        image = Image.fromarray(getattr(data, list(_PHOTOS)[place])()).convert("RGB")
        left, top = (side * (1 - 0.8**zoom) / 2 for side in image.size)
        images.append(
            np.asarray(image.resize((width, height), box=(left, top, image.width - left, image.height - top)))
        )
    return ((np.array(images) / 255 - _MEAN) / _STD).transpose(0, 3, 1, 2).astype(np.float32, order="C")


@lru_cache(maxsize=1)
def recorded_step(shape: Shape) -> dict[str, Recorded]:
    """Every convolution of one training step on photos of that shape, by its name in the state dict."""
    import ndnn

    state, g = pretrained_state(), Graph(shape, "float32", fused=False)
    resnet(g, state, training=True)
    dy = np.zeros(g.shapes[-1], np.float32)
    dy[np.arange(len(dy)), np.resize(list(_PHOTOS.values()), len(dy))] = -1 / len(dy)
    tape = Tape(ndnn, g.nodes, channels_last=False)
    names = {id(array): key.removesuffix(".weight") for key, array in state.items()}
    return {
        names[id(step.node.arrays["weight"])]: Recorded(step.node, step.x, step.dy)
        for step in tape.backward(tape.forward(photos(shape)), dy, of_input=False)
        if step.node.op == "conv"
    }
