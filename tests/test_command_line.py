import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from PIL import ExifTags, Image
from safetensors.numpy import load_file, save_file

import ndnn
from emulator import emulated
from ndnn._cli import DEFAULT_MODEL, checkpoint, classify, main
from ndnn._cli.photos import Preprocessing

SAMPLE = classify.sample_photo()
PREPROCESSING = Preprocessing.from_config({"crop_pct": 0.95})
LEVEL = 1 / 255 / 0.224  # one grey level, once normalised


def run(*arguments, before="", **environment):
    """The command in a new process, after the statements `before`."""
    program = ["-c", f"{before}; import runpy; runpy.run_module('ndnn', run_name='__main__')"] if before else []
    command = [sys.executable, *(program or ["-m", "ndnn"]), *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def assert_one_line(done, *words):
    assert (done.returncode, done.stdout) == (1, "")
    assert len(done.stderr.splitlines()) == 1, done.stderr
    assert all(str(word) in done.stderr for word in words), done.stderr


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


@pytest.mark.parametrize("size", [(600, 400), (333, 601), (90, 70)])
def test_preprocessing_scales_the_short_side_and_crops_the_centre(photo, tmp_path, size):
    image = photo.resize(size)
    image.save(tmp_path / "photo.png")
    width, height = (int(235 * length / min(size)) for length in size)
    top, left = round((height - 224) / 2), round((width - 224) / 2)
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))[top : top + 224, left : left + 224]
    expected = (pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    actual = PREPROCESSING.read(tmp_path / "photo.png")
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected.transpose(2, 0, 1), rtol=0, atol=2.01 * LEVEL)


def grey(photo):
    return photo.convert("L")


def sixteen_bits(photo, order="<"):
    return Image.fromarray((np.asarray(grey(photo), np.uint16) * 257).astype(f"{order}u2"))


def palette(photo):
    return photo.quantize(64)


def left_half(photo, mode, colour):
    image = photo.convert(mode)
    image.paste(colour, (0, 0, 300, 400))
    return image


@pytest.mark.parametrize(
    ("suffix", "make", "clean"),
    [
        ("png", grey, grey),
        ("png", lambda photo: photo.convert("LA"), grey),
        ("png", sixteen_bits, grey),
        ("pgm", sixteen_bits, grey),
        ("tif", lambda photo: sixteen_bits(photo, ">"), grey),
        ("png", lambda photo: photo.convert("RGBA"), Image.Image.copy),
        ("png", lambda photo: left_half(photo, "RGBA", (9, 200, 9, 0)), lambda photo: left_half(photo, "RGB", "white")),
        ("png", palette, palette),
        ("gif", palette, palette),
        ("tif", lambda photo: photo.convert("CMYK"), Image.Image.copy),
    ],
    ids=["grey", "grey-alpha", "16-bit", "pgm", "big-endian", "rgba", "transparent", "palette", "gif", "cmyk"],
)
def test_other_pixel_formats_read_as_clean_rgb(photo, tmp_path, suffix, make, clean):
    make(photo).save(tmp_path / f"other.{suffix}")
    clean(photo).convert("RGB").save(tmp_path / "clean.bmp")
    actual, expected = (PREPROCESSING.read(tmp_path / name) for name in (f"other.{suffix}", "clean.bmp"))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("mode", "scale"), [("CMYK", 1), ("RGB", 5)])
def test_cmyk_and_large_jpegs_read_as_the_original(photo, tmp_path, mode, scale):
    photo.resize((600 * scale, 400 * scale)).convert(mode).save(tmp_path / "photo.jpg", quality=98)
    assert np.abs(PREPROCESSING.read(tmp_path / "photo.jpg") - PREPROCESSING.read(SAMPLE)).mean() < 1.5 * LEVEL


@pytest.mark.parametrize(("suffix", "levels"), [("jpg", 1.5), ("png", 0), ("tif", 0)])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")]
)
def test_exif_orientation_is_applied(photo, tmp_path, orientation, stored, suffix, levels):
    exif, path = Image.Exif(), tmp_path / f"turned.{suffix}"
    exif[ExifTags.Base.Orientation] = orientation
    photo.transpose(Image.Transpose[stored]).save(path, exif=exif, **({"quality": 98} if levels else {}))
    assert np.abs(PREPROCESSING.read(path) - PREPROCESSING.read(SAMPLE)).mean() <= levels * LEVEL


def test_a_long_thin_image_is_not_scaled_whole(tmp_path):
    Image.new("L", (1_000_000, 1), 255).save(tmp_path / "line.png")  # 165 GB at a height of 235
    white = np.broadcast_to((1 - PREPROCESSING.mean) / PREPROCESSING.std, (224, 224, 3))
    np.testing.assert_array_equal(PREPROCESSING.read(tmp_path / "line.png"), white.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("missing.jpg", "no such file"),
        ("notes.jpg", "not an image"),
        ("empty.jpg", "not an image"),
        ("cut.jpg", "truncated"),
        ("float.tif", "32-bit"),
        (".", "directory"),
    ],
)
def test_a_bad_photo_is_one_line(command, folder, photo, name, words):
    (folder / "notes.jpg").write_text("not a photo")
    (folder / "empty.jpg").touch()
    photo.save(folder / "cut.jpg")
    os.truncate(folder / "cut.jpg", 20_000)
    photo.convert("F").save(folder / "float.tif")
    assert_one_line(command(folder / name, "--model", folder), folder / name, words)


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


@pytest.mark.parametrize("name", [".", "model.safetensors"])
@pytest.mark.parametrize(
    ("config", "label"),
    [
        (None, "class 1"),
        ({"label_names": ["fish", "coffee", "banana"]}, "coffee"),
        ({"id2label": {"2": "banana", "0": "fish", "1": "coffee"}}, "coffee"),
    ],
)
def test_a_model_with_its_own_classes_has_its_own_labels(command, folder, name, config, label):
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    done = command("--model", folder / name)
    assert done.returncode == 0
    _, best, *others = done.stdout.splitlines()
    assert best.endswith(f"%  {label}")
    assert len(others) == 2


def test_the_configuration_sets_the_preprocessing(folder):
    config = {"input_size": [3, 64, 64], "crop_pct": 1, "interpolation": "bilinear", "mean": [0] * 3, "std": [1] * 3}
    (folder / "config.json").write_text(json.dumps({"pretrained_cfg": config}))
    Image.new("RGB", (80, 70), (0, 51, 255)).save(folder / "flat.png")
    pixels = checkpoint.load_checkpoint(str(folder)).preprocessing.read(folder / "flat.png")
    np.testing.assert_allclose(pixels, np.broadcast_to(np.reshape([0, 0.2, 1], (3, 1, 1)), (3, 64, 64)), rtol=1e-6)


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"label_names": ["one"]}', '{"pretrained_cfg": {"input_size": [3, 99999, 99999]}}']
)
def test_a_bad_configuration_is_one_line(command, folder, text):
    (folder / "config.json").write_text(text)
    assert_one_line(command("--model", folder), "config.json")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"layer1.0.conv1.weight": np.zeros((64, 64, 1, 1), np.float32)}, "ResNet-18"),
        ({"fc.bias": np.full(3, np.nan, np.float32)}, "NaN"),
    ],
)
def test_wrong_weights_are_one_line(command, tmp_path, three_classes, change, words):
    save_file(three_classes | change, tmp_path / "model.safetensors")
    assert_one_line(command("--model", tmp_path), words)


@pytest.mark.parametrize("size", [0, 100, 1_000_000])
def test_a_cut_weights_file_is_one_line(command, folder, size):
    os.truncate(folder / "model.safetensors", size)
    assert_one_line(command("--model", folder), "cannot read", "model.safetensors")


def test_a_missing_model_is_one_line(command, tmp_path):
    assert_one_line(command("--model", tmp_path), "has no model.safetensors")
    for name in (tmp_path / "gone", "weights/gone.safetensors", "resnet18"):
        assert_one_line(command("--model", name), name, "no file or folder")


def test_an_offline_download_is_one_line(tmp_path):
    assert_one_line(run("classify", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path)), "cannot download", DEFAULT_MODEL)


@pytest.mark.parametrize(("code", "words"), [("RepoNotFound", "no such model"), ("EntryNotFound", "has no")])
def test_a_refused_download_is_one_line(tmp_path, code, words):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1", "HF_HUB_OFFLINE": "0"}
        done = run("classify", "--model", "owner/model", HF_HUB_CACHE=str(tmp_path), **hub)
        server.shutdown()
    assert_one_line(done, "owner/model", words)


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
    assert threads == ("threads: 3" if ndnn._cpu._runtime.has_openmp else "threads: 1 (built without OpenMP)")
    assert gpu == "GPU: none (CuPy is not installed)"
