"""Fixtures of the tests of the command line and of the examples."""

import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from commands import SAMPLE
from ndnn._cli import DEFAULT_MODEL, checkpoint, main

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path):
    """A program of examples/, in a new process."""

    def program(name, *arguments):
        command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    return program


@pytest.fixture
def command(capsys):
    """`classify` in this process."""

    def call(*arguments):
        status = main(["classify", *map(str, arguments)])
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    return call


@pytest.fixture(scope="module")
def photo():
    with Image.open(SAMPLE) as image:
        return image.copy()


@pytest.fixture(scope="module")
def three_classes():
    """The default model, cut down to a goldfish, an espresso and a banana."""
    state = load_file(checkpoint._locate(DEFAULT_MODEL)[0])
    return state | {key: state[key][[1, 967, 954]] for key in ("fc.weight", "fc.bias")}


@pytest.fixture
def folder(tmp_path, three_classes):
    save_file(three_classes, tmp_path / "model.safetensors")
    return tmp_path
