"""What the examples on text share: a model's tokenizer."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer


def load_tokenizer(hub_name: str, most_tokens: int) -> Any:
    """It pads nothing, and cuts a longer text short."""
    settings = json.loads(Path(hf_hub_download(hub_name, "tokenizer.json")).read_bytes())
    truncation = {"max_length": most_tokens, "direction": "Right", "strategy": "LongestFirst", "stride": 0}
    tokenizer = Tokenizer.from_str(json.dumps(settings | {"padding": None, "truncation": truncation}))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1 on, it must be
