"""Build ndnn, test it on this machine's GPU, and time it beside PyTorch and a device copy. It needs no network."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEFAULT_STEPS = ("build", "test", "time")
TESTS = "tests/cuda", "tests/ops"  # the others need packages or downloads that a GPU machine may lack
SANITIZED_TESTS = "tests/cuda", "tests/ops/test_operators.py", "tests/ops/test_lines.py"  # these reach every kernel
_KERNEL_TESTS = "not emulat and not nvrtc and not real_gpu and not pretrained"

# CuPy's pool would hide an access that strays from one array into the next.
_WITHOUT_POOL = "import sys, cupy, pytest; cupy.cuda.set_allocator(None); sys.exit(pytest.main(sys.argv[1:]))"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add(
        "--steps", nargs="+", choices=[*DEFAULT_STEPS, "sanitize"], default=DEFAULT_STEPS, help="(default: %(default)s)"
    )
    add("--minutes", type=float, default=9, help="stop after this long (default: %(default)s)")
    add("--output", type=Path, default=ROOT / "build" / "gpu", help="the folder for logs and tables")
    add("--seed", type=int, help="time shapes drawn from this seed, in place of the fixed ones")
    add("--match", default="", metavar="TEXT", help="time only the cases whose group and name hold this text")
    return parser


def commands(step: str, options: argparse.Namespace) -> list[list[str]]:
    python, pytest_options = sys.executable, ["-q", "--tb=short", "--backend=cuda"]
    if step == "build":
        return [[python, "setup.py", "--quiet", "build_ext", "--inplace"]]
    if step == "test":
        # Most of the suite's time goes on compiling kernels. Tests of streams and of size want the GPU to themselves.
        workers = [f"--numprocesses={min(os.cpu_count() or 1, 8)}"] if find_spec("xdist") else []
        choices = [*TESTS, "-k", _KERNEL_TESTS, *workers], ["tests/cuda/test_real_gpu.py"]
        return [[python, "-m", "pytest", *pytest_options, *choice] for choice in choices]
    if step == "sanitize":
        kernels = [python, "-c", _WITHOUT_POOL, *pytest_options, *SANITIZED_TESTS, "-k", _KERNEL_TESTS, "--effort=0.1"]
        return [
            ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", *kernels]
            for tool in ("memcheck", "racecheck")
        ]
    seed = [] if options.seed is None else [str(options.seed)]
    return [[python, "-m", "benchmarks.gpu.report", options.match, *seed]]


def run(command: list[str], log: Path, seconds: float) -> bool:
    """Only the CPU's baseline kernels are built: they are what GPU results are compared with."""
    path = os.pathsep.join([str(ROOT / "pkg"), *filter(None, [os.environ.get("PYTHONPATH")])])
    settings = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "NDNN_BUILD_ISAS": "baseline", "NDNN_ISA": "baseline"}
    with log.open("a") as file:
        try:
            done = subprocess.run(
                command, cwd=ROOT, env=os.environ | settings, stdout=file, stderr=file, timeout=max(seconds, 0)
            )
        except subprocess.TimeoutExpired:
            print("\nout of time", file=file)
            return False
    return done.returncode == 0


def main() -> None:
    options = make_parser().parse_args()
    deadline, failed = time.monotonic() + 60 * options.minutes, []
    options.output.mkdir(parents=True, exist_ok=True)
    for step in options.steps:
        log, start = options.output / f"{step}.log", time.monotonic()
        log.write_text("")
        outcomes = [run(command, log, deadline - time.monotonic()) for command in commands(step, options)]
        print(f"== {step}: {'passed' if all(outcomes) else 'FAILED'} in {time.monotonic() - start:.0f} s; see {log}")
        print(*log.read_text().splitlines()[-20:], sep="\n", flush=True)
        if not all(outcomes):
            failed.append(step)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
