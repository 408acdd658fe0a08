"""Compiles the benchmarks' own C files."""

from __future__ import annotations

import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from ctypes import CDLL
from pathlib import Path


def load(name: str, flags: Sequence[str] = ()) -> CDLL:
    """`name` is a file in this folder."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = str(Path(__file__).with_name(name)), str(Path(folder, "library.so"))
        compiler = shlex.split(os.environ.get("CC", "cc"))
        subprocess.run([*compiler, "-O3", "-shared", "-fPIC", *flags, source, "-o", library], check=True)
        return CDLL(library)
