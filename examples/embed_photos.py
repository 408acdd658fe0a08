"""Say how alike photos are, by their embeddings from a pretrained DINOv2-small."""

import argparse
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import ndnn

if TYPE_CHECKING or __package__:
    from .imagenet import prepare
    from .transformer import Array, Block, State, linear, norm, numbered
else:  # run as a script
    from imagenet import prepare
    from transformer import Array, Block, State, linear, norm, numbered

HUB_NAME = "facebook/dinov2-small"
HEADS, EPSILON, PATCH = 6, 1e-6, 14


def block(state: State, name: str, **options: Any) -> Block:
    projections = (f"{name}.attention.attention.{part}" for part in ("query", "key", "value"))
    return Block(
        heads=HEADS,
        norm_first=True,
        attention_norm=norm(state, f"{name}.norm1", EPSILON),
        project=linear(state, *projections, **options),
        merge=linear(state, f"{name}.attention.output.dense", gain=state[f"{name}.layer_scale1.lambda1"], **options),
        mlp_norm=norm(state, f"{name}.norm2", EPSILON),
        widen=linear(state, f"{name}.mlp.fc1", activation="gelu", **options),
        narrow=linear(state, f"{name}.mlp.fc2", gain=state[f"{name}.layer_scale2.lambda1"], **options),
    )


class DINOv2:
    """From Transformers' state dict. The options, such as `precision`, go to each `ndnn.FC` and `ndnn.Conv`."""

    def __init__(self, state: State, **options: Any) -> None:
        weight, bias = (state[f"embeddings.patch_embeddings.projection.{part}"] for part in ("weight", "bias"))
        self.patches = ndnn.Conv(weight, bias, stride=PATCH, data_format="NHWC", **options)
        [positions] = state["embeddings.position_embeddings"]
        side = math.isqrt(len(positions) - 1)
        self.class_token = state["embeddings.cls_token"] + positions[0]
        self.positions = positions[1:].reshape(side, side, -1)
        self.blocks = [block(state, name, **options) for name in numbered(state, "encoder.layer")]
        self.norm = norm(state, "layernorm", EPSILON)

    def embed(self, photos: Array) -> Array:
        """A class token, and then one for each patch. The positions were learned on another grid of patches."""
        patches = self.patches(photos)
        count, height, width, channels = patches.shape
        patches += ndnn.resize(self.positions, (height, width), mode="cubic", data_format="HWC")
        return np.concatenate([self.class_token.repeat(count, 0), patches.reshape(count, -1, channels)], axis=1)

    def encode(self, x: Array) -> Array:
        for each in self.blocks:
            x = each(x)
        return self.norm(x)

    def __call__(self, photos: Array) -> Array:
        """From normalised (N, H, W, 3) photos of any size to (N, channels) embeddings."""
        return self.encode(self.embed(photos))[:, 0]


def sample_photos() -> dict[str, Array]:
    left, right, _ = skimage.data.stereo_motorcycle()
    return {"motorcycle": left, "the same, from the right": right, "cat": skimage.data.chelsea()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", help="the first is compared with each (default: three samples)")
    parser.add_argument("--precision", choices=["full", "fast"], default="full", help="of the linear layers")
    options = parser.parse_args()
    photos = {path: np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB")) for path in options.paths}
    photos = photos or sample_photos()
    model = DINOv2(load_file(hf_hub_download(HUB_NAME, "model.safetensors")), precision=options.precision)
    vectors = np.concatenate([model(prepare(photo)) for photo in photos.values()])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    for name, similarity in zip(photos, vectors @ vectors[0], strict=True):
        print(f"{similarity:5.2f}  {name}")


if __name__ == "__main__":
    main()
