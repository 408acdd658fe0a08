"""What the pretrained networks share: the download, the photo's preparation and the labels."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import ndnn

SIZE, BORDER = 224, 16
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def prepare(photo: Any) -> Any:
    """From an (H, W, 3) uint8 photo to a normalised batch of one, with channels last."""
    square = ImageOps.fit(Image.fromarray(photo), (SIZE + 2 * BORDER,) * 2)
    pixels = np.asarray(ImageOps.crop(square, BORDER), np.float32)
    return ndnn.affine_channel(pixels[None], 1 / (255 * STD), -MEAN / STD, data_format="NHWC")


def name_sample_photo(network: Callable[[dict[str, Any]], Any], hub_name: str) -> None:
    model = network(load_file(hf_hub_download(hub_name, "model.safetensors")))
    # timm's configurations do not list ImageNet's labels, and this one does.
    labels = json.loads(Path(hf_hub_download("microsoft/resnet-18", "config.json")).read_bytes())["id2label"]
    probabilities = ndnn.softmax(model(prepare(skimage.data.coffee())))[0]
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:6.1%}  {labels[str(index)]}")
