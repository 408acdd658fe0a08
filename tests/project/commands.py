"""Runs `python -m ndnn`, and checks its one-line errors."""

import os
import subprocess
import sys

from ndnn._cli import classify
from ndnn._cli.config import read_preprocessing

SAMPLE = classify.sample_photo()
PREPROCESSING = read_preprocessing({"crop_pct": 0.95})


def run(*arguments, before="", **environment):
    """The command in a new process, after the statements `before`."""
    program = ["-c", f"{before}; import runpy; runpy.run_module('ndnn', run_name='__main__')"] if before else []
    command = [sys.executable, *(program or ["-m", "ndnn"]), *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def assert_one_line(done, *words):
    assert (done.returncode, done.stdout) == (1, "")
    assert len(done.stderr.splitlines()) == 1, done.stderr
    assert all(str(word) in done.stderr for word in words), done.stderr
