"""The command line: `python -m ndnn`."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence

from .errors import UserError
from .info import info

DEFAULT_MODEL = "timm/resnet18.a1_in1k"
INSTALL_MODELS = """install the models extra, with pip install ".[models]" in ndnn's source folder"""


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m ndnn", description="Neural-network kernels on NumPy and CuPy.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "print the likeliest labels of each photo"
    add = commands.add_parser("classify", help=summary, description=summary).add_argument
    add("photos", nargs="*", metavar="PHOTO", help="image files, or folders of them (default: a sample)")
    add(
        "--model",
        default=DEFAULT_MODEL,
        metavar="HUB_NAME_OR_PATH",
        help="a ResNet or ResNeXt: a Hugging Face name, a folder or a .safetensors file (default: %(default)s)",
    )
    add("--top", type=_count, default=5, metavar="N", help="how many labels to print (default: %(default)s)")
    add("--json", action="store_true", help="print a line of JSON for each photo")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="where the model runs (default: %(default)s)")
    add(
        "--precision",
        choices=["full", "fast"],
        default="full",
        help="fast rounds the operands of products, which moves the logits slightly (default: %(default)s)",
    )
    add("--time", action="store_true", help="also print how long the model takes, once it is prepared")
    commands.add_parser("info", help="print the version, instruction set, threads and GPU")
    return parser


def _run(options: argparse.Namespace) -> int:
    if options.command == "info":
        print(info())
        return 0
    try:
        from .classify import classify
    except ModuleNotFoundError as error:
        raise UserError(f"classify needs {error.name}: {INSTALL_MODELS}") from None
    return classify(
        options.photos,
        options.model,
        options.device,
        precision=options.precision,
        top=options.top,
        as_json=options.json,
        timed=options.time,
    )


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for labels and file names that its encoding lacks
    try:
        status = _run(_parser().parse_args(arguments))
        sys.stdout.flush()
        return status
    except UserError as error:
        error.show()
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python flushes once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
