"""The arguments, output and exit status of `python -m ndnn`."""

import json
import os
import re
import shutil
import sys
import tracemalloc

import pytest

import ndnn
from commands import PREPROCESSING, SAMPLE, assert_one_line, run
from emulator import emulated
from ndnn._cli import classify
from rounding import rounds


def test_the_sample_is_named_in_little_memory():
    # A child's ru_maxrss starts from its parent's, so ask the kernel for this program's own.
    report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    done = run("classify", "--time", before=report if sys.platform == "linux" else "")
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert lines[0] == SAMPLE
    assert lines[1].endswith("%  espresso")
    assert re.match(r"[\d.]+ ms a photo on cpu", lines[6])
    if sys.platform == "linux":
        assert int(re.search(r"VmHWM:\s*(\d+) kB", done.stdout)[1]) * 1024 < 400e6


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("missing.jpg", "no such file"),
        ("notes.jpg", "not an image"),
        ("empty.jpg", "not an image"),
        ("cut.jpg", "truncated"),
        ("float.tif", "32-bit"),
    ],
)
def test_a_bad_photo_is_one_line(command, folder, photo, name, words):
    (folder / "notes.jpg").write_text("not a photo")
    (folder / "empty.jpg").touch()
    photo.save(folder / "cut.jpg")
    os.truncate(folder / "cut.jpg", 20_000)
    photo.convert("F").save(folder / "float.tif")
    assert_one_line(command(folder / name, "--model", folder), folder / name, words)


def test_a_folder_stands_for_the_photos_in_it_and_below(command, folder, photo):
    shown = ["a.JPG", "b.png", "2020/c.webp", "2021/may/d.tif"]
    for name in [*shown, "._a.jpg", ".thumbnails/a.png", "album.pdf"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        photo.resize((60, 40)).save(folder / name)
    (folder / "2020" / "loop").symlink_to(folder)
    done = command(folder, SAMPLE, "--model", folder, "--top", 1)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[::2] == [*(str(folder / name) for name in shown), SAMPLE]


def test_a_folder_with_no_readable_photo_is_one_line(command, folder):
    assert_one_line(command(folder, "--model", folder), folder, "no file named as an image")
    (folder / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    assert_one_line(command(folder, "--model", folder), "phone.HEIC", "format")


@pytest.mark.parametrize(("top", "count"), [(1, 1), (2, 2), (1000, 3)])
def test_json_has_a_line_for_each_photo_with_what_the_text_has(command, folder, top, count):
    odd = shutil.copy(SAMPLE, folder / 'caf\xe9 "1"\n.png')
    done = command(SAMPLE, odd, "--model", folder, "--top", top, "--json", *["--time"] * (top == 1))
    first, second = map(json.loads, done.stdout.splitlines())
    assert (first["photo"], second["photo"]) == (SAMPLE, str(odd))
    assert (len(first["top"]), first["top"][0]["class_index"]) == (count, 1)
    assert ("ms a photo" in done.stderr) == (top == 1)
    lines = [f"  {guess['probability']:6.1%}  {guess['label']}" for guess in first["top"]]
    assert command("--model", folder, "--top", top).stdout.splitlines() == [SAMPLE, *lines]


def test_fast_precision_gives_nearly_the_same_probabilities(cpu, command, folder):
    runs = [command("--model", folder, "--json", "--precision", each) for each in ("fast", "full")]
    fast, full = ([guess["probability"] for guess in json.loads(done.stdout)["top"]] for done in runs)
    assert fast == pytest.approx(full, rel=0.05)
    assert (fast == full) != rounds(cpu)


@pytest.mark.parametrize("top", ["0", "-1", "1.5", "all"])
def test_a_bad_count_is_named(command, capsys, top):
    with pytest.raises(SystemExit, match="2"):
        command("--top", top)
    assert "--top: expected a whole number" in capsys.readouterr().err


def test_a_bad_photo_does_not_stop_the_others(command, folder, monkeypatch):
    monkeypatch.setattr(classify, "BATCH", 2)
    (folder / "empty.jpg").touch()
    alone = command(SAMPLE, "--model", folder)
    done = command(SAMPLE, *[folder / "empty.jpg"] * 3, SAMPLE, SAMPLE, "--model", folder)
    assert (done.returncode, done.stdout) == (1, alone.stdout * 3)
    assert done.stderr.count("ndnn: cannot read") == 3


def test_many_photos_are_read_in_bounded_memory_with_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(classify, "BATCH", 4)
    tracemalloc.start()
    count = sum(len(batch) for _, batch in classify._batches([SAMPLE] * 101, PREPROCESSING))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 101
    assert peak < 40 * PREPROCESSING.read(SAMPLE).nbytes
    assert "/101" in capsys.readouterr().err


@pytest.mark.parametrize("module", ["PIL", "safetensors", "huggingface_hub", "tqdm", "skimage"])
def test_a_missing_extra_is_one_line(module):
    assert_one_line(run("classify", before=f"import sys; sys.modules[{module!r}] = None"), "models extra")


def test_cuda_without_cupy_or_a_gpu_is_one_line():
    without_cupy = "import sys; sys.modules['cupy'] = None"
    assert_one_line(run("classify", "--device", "cuda", before=without_cupy), "CuPy is not installed")
    assert_one_line(run("classify", "--device", "cuda", CUDA_VISIBLE_DEVICES=""), "CuPy")


@pytest.mark.skipif(not shutil.which("c++"), reason="the emulator needs a C++ compiler")
def test_cuda_gives_the_cpu_s_ranking_in_the_emulator(command, folder):
    (folder / "config.json").write_text(json.dumps({"pretrained_cfg": {"input_size": [3, 32, 32]}}))
    on_cpu = command("--model", folder)
    with emulated():
        on_cuda = command("--model", folder, "--device", "cuda")
    assert (on_cuda.returncode, on_cuda.stdout) == (0, on_cpu.stdout)


def test_an_unknown_instruction_set_is_one_line():
    assert_one_line(run("info", NDNN_ISA="mmx"), "NDNN_ISA", "mmx", "baseline")


def test_info_needs_no_extra():
    bare = "import sys; sys.modules.update(dict.fromkeys(['cupy', 'PIL', 'huggingface_hub', 'safetensors', 'tqdm']))"
    version, isa, threads, gpu = run("info", before=bare, NDNN_ISA="baseline", OMP_NUM_THREADS="3").stdout.splitlines()
    assert (version, isa) == (f"ndnn {ndnn.__version__}", "instruction set: baseline")
    assert threads == ("threads: 3" if ndnn._cpu.compiled.threads.has_openmp else "threads: 1 (built without OpenMP)")
    assert gpu == "GPU: none (CuPy is not installed)"
