import http.server
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import threading
import tracemalloc
import zipfile

import numpy as np
import pytest
from PIL import ExifTags, Image
from safetensors.numpy import load_file, save_file

import ndnn
from emulator import emulated
from ndnn._cli import DEFAULT_MODEL, checkpoint, classify, main
from ndnn._cli.config import read_config, read_preprocessing
from ndnn._cli.errors import UserError

SAMPLE = classify.sample_photo()
PREPROCESSING = read_preprocessing({"crop_pct": 0.95})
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


STORED_AS = dict(
    enumerate(
        ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_90", "TRANSVERSE", "ROTATE_270"], 2
    )
)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("make", [grey, sixteen_bits, palette, lambda photo: photo.convert("RGBA")])
def test_a_turned_tiff_of_any_kind_is_upright(photo, tmp_path, make, compression):
    image, path = make(photo.resize((60, 40))), tmp_path / "photo.tif"
    image.save(tmp_path / "upright.png")
    expected = PREPROCESSING.read(tmp_path / "upright.png")
    for orientation, stored in STORED_AS.items():
        tags = {ExifTags.Base.Orientation: orientation}
        image.transpose(Image.Transpose[stored]).save(path, tiffinfo=tags, compression=compression)
        np.testing.assert_array_equal(PREPROCESSING.read(path), expected)


BYTE, ASCII, SHORT, LONG, FLOAT = 1, 2, 3, 4, 11


def tiff_directory(tags):
    """A TIFF's or EXIF block's header, with a type and up to four bytes for each tag."""
    entries = [
        struct.pack("<HHI4s", tag, kind, len(data) // {SHORT: 2, LONG: 4, FLOAT: 4}.get(kind, 1), data)
        for tag, (kind, data) in sorted(tags.items())
    ]
    return b"II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    "odd",
    [
        {"XResolution": (ASCII, b"72\0")},
        {"XResolution": (BYTE, b"H"), "ResolutionUnit": (SHORT, b"\2\0")},
        {"Make": (FLOAT, struct.pack("<f", 1.5))},
        {"ImageWidth": (ASCII, b"abc\0")},
        {"ExifOffset": (ASCII, b"abc\0")},
        {"GPSInfo": (LONG, b"\xff" * 4)},
        {"Orientation": (BYTE, b"\6")},
        {"Orientation": (ASCII, b"6\0")},
    ],
    ids=str,
)
def test_exif_tags_of_odd_types_leave_a_photo_upright(photo, tmp_path, odd, suffix):
    image, read = photo.resize((60, 40)).transpose(Image.Transpose.ROTATE_90), []
    for tags in ({}, odd):
        tags = {ExifTags.Base[name]: value for name, value in ({"Orientation": (SHORT, b"\6\0")} | tags).items()}
        image.save(tmp_path / f"photo.{suffix}", exif=b"Exif\0\0" + tiff_directory(tags))
        read.append(PREPROCESSING.read(tmp_path / f"photo.{suffix}"))
    np.testing.assert_array_equal(*read)


@pytest.mark.parametrize("exif", [b"not a directory", b"II*\0"])
def test_unreadable_exif_is_ignored(photo, tmp_path, exif):
    photo.save(tmp_path / "photo.png", exif=b"Exif\0\0" + exif, compress_level=0)
    np.testing.assert_array_equal(PREPROCESSING.read(tmp_path / "photo.png"), PREPROCESSING.read(SAMPLE))


def write_tiff(path, size, data, **tags):
    """An uncompressed TIFF, of kinds that Pillow does not write."""
    start = 256
    tags = {"ImageWidth": size[0], "ImageLength": size[1], "PhotometricInterpretation": 1} | tags
    tags |= {"StripOffsets": start, "StripByteCounts": len(data)}
    header = tiff_directory({ExifTags.Base[name]: (LONG, struct.pack("<I", value)) for name, value in tags.items()})
    path.write_bytes(header.ljust(start, b"\0") + data)


def test_grey_tiffs_of_12_bits_or_with_white_as_zero_read_as_8_bits(photo, tmp_path):
    grey(photo).save(tmp_path / "clean.bmp")
    levels = np.asarray(grey(photo))
    bits = np.unpackbits(levels[..., None], axis=-1)
    write_tiff(
        tmp_path / "12.tif", photo.size, np.packbits(np.dstack([bits, bits[..., :4]])).tobytes(), BitsPerSample=12
    )
    inverted = ((255 - levels).astype("<u2") * 257).astype("<u2").tobytes()
    write_tiff(tmp_path / "white.tif", photo.size, inverted, BitsPerSample=16, PhotometricInterpretation=0)
    for name in ("12.tif", "white.tif"):
        np.testing.assert_array_equal(PREPROCESSING.read(tmp_path / name), PREPROCESSING.read(tmp_path / "clean.bmp"))


@pytest.mark.parametrize(
    ("tags", "words"),
    [
        ({"BitsPerSample": 12, "SamplesPerPixel": 3, "PhotometricInterpretation": 2}, "12-bit"),
        ({"BitsPerSample": 8, "SampleFormat": 2}, "signed"),
        ({"BitsPerSample": 16, "SampleFormat": 2}, "signed"),
    ],
)
def test_other_tiffs_are_refused_by_name(tmp_path, tags, words):
    write_tiff(tmp_path / "photo.tif", (2, 2), bytes(18), **tags)
    with pytest.raises(UserError, match=rf"photo\.tif: .*{words}"):
        PREPROCESSING.read(tmp_path / "photo.tif")


@pytest.mark.parametrize(
    ("mode", "size", "scaled", "corner"),
    [
        ("center", (64, 32), (120, 80), (-44, -8)),
        ("center", (32, 96), (120, 80), (-12, -24)),
        ("squash", (64, 64), (80, 80), (-8, -8)),
        ("squash", (64, 32), (40, 80), (-4, -8)),
        ("border", (64, 64), (80, 53), (-8, 5)),
        ("border", (32, 96), (60, 40), (18, -4)),
    ],
)
def test_crop_modes_and_sizes_that_are_not_square(photo, mode, size, scaled, corner):
    config = {"input_size": [3, *size], "crop_pct": 0.8, "crop_mode": mode, "test_input_size": [3, 288, 288]}
    canvas = Image.new("RGB", size[::-1], (124, 116, 104))
    canvas.paste(photo.resize(scaled, Image.Resampling.BICUBIC), corner)
    expected = (np.asarray(canvas) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    actual = read_preprocessing(config).read(SAMPLE)
    np.testing.assert_allclose(actual, expected.transpose(2, 0, 1), rtol=0, atol=2.01 * LEVEL)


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


@pytest.mark.parametrize("top", ["0", "-1", "1.5", "all"])
def test_a_bad_count_is_named(command, capsys, top):
    with pytest.raises(SystemExit, match="2"):
        command("--top", top)
    assert "--top: expected a whole number" in capsys.readouterr().err


def test_resnet50_names_the_sample(command):
    assert command("--model", "timm/resnet50.a1_in1k", "--top", 1).stdout.endswith("%  espresso\n")


def test_a_prefix_changes_nothing_and_a_missing_classifier_is_one_line(command, folder, three_classes):
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet18"}))
    save_file({f"module.{key}": array for key, array in three_classes.items()}, folder / "prefixed.safetensors")
    done = command("--model", folder / "prefixed.safetensors")
    assert (done.returncode, done.stdout) == (0, command("--model", folder).stdout)
    save_file({key: array for key, array in three_classes.items() if "fc." not in key}, folder / "body.safetensors")
    assert_one_line(command("--model", folder / "body.safetensors"), "no classifier")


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


BAD_VALUES = {
    "input_size": [224, [], [1, 224, 224], [3, 0, 224], [3, 224, 1.5], [3, 224, "224"]],
    "crop_pct": [0, 1.5, "0.9", True, float("nan")],
    "crop_mode": ["rrc", 1],
    "interpolation": ["cubic", 3],
    "mean": [0.5, [0.5], [124, 116, 104], [0.5, 0.5, None], [float("nan")] * 3],
    "std": [[0, 1, 1], [-1, 1, 1], [1e-50] * 3, [float("inf")] * 3, "1"],
    "architecture": [18, "resnetaa50", "resnetblur18", "resnet50_gn", "resnet18d", "seresnet18", "resnetv2_50"],
    "global_pool": ["max", "avgmax"],
    "model_args": [[], {"act_layer": "silu"}, {"output_stride": 8}, {"aa_layer": "avg"}],
    "pretrained_cfg": [[]],
}


@pytest.mark.parametrize("key", BAD_VALUES)
def test_a_bad_value_is_named_with_what_it_may_be(command, folder, key):
    for value in [None, *BAD_VALUES[key]]:
        at_top = key in ("architecture", "global_pool", "model_args", "pretrained_cfg")
        config = {"pretrained_cfg": {}, key: value} if at_top else {"pretrained_cfg": {key: value}}
        (folder / "config.json").write_text(json.dumps(config))
        assert_one_line(command("--model", folder), f"configuration: {key} ", "; expected")


@pytest.mark.parametrize("labels", ["abc", 3, [None] * 3, {"1": "a", "2": "b", "3": "c"}])
def test_bad_labels_are_named(command, folder, labels):
    (folder / "config.json").write_text(json.dumps({"label_names": labels}))
    assert_one_line(command("--model", folder), "label_names is")


def test_plain_architectures_pass():
    names = {
        "resnet18": 18,
        "tv_resnet152": 152,
        "wide_resnet50_2": 50,
        "resnext101_32x8d": 101,
        "resnet34.a1_in1k": 34,
    }
    for name, depth in names.items():
        assert read_config({"architecture": name, "model_args": {"drop_rate": 0.1}}).depth == depth


def test_an_architecture_must_be_that_of_the_weights(command, folder):
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet34"}))
    assert_one_line(command("--model", folder), "architecture has 34 layers")


def test_an_older_configuration_has_its_preprocessing_at_the_top():
    assert read_config({"architecture": "resnet18", "input_size": [3, 32, 48]}).preprocessing.size == (48, 32)


@pytest.mark.parametrize("name", ["weights.pth", "pytorch_model.bin", "model.safetensors"])
def test_a_pytorch_checkpoint_is_named(command, tmp_path, name):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    for model in (tmp_path / name, tmp_path):
        assert_one_line(command("--model", model), "is a PyTorch checkpoint", "save_file")


def test_a_checkpoint_of_transformers_is_named(command, tmp_path):
    save_file({"resnet.embedder.embedder.convolution.weight": np.ones(1)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["ResNetForImageClassification"]}))
    assert_one_line(command("--model", tmp_path), "Transformers' key names", "timm")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"layer1.0.conv1.weight": np.zeros((64, 64, 1, 1), np.float32)}, "plain ResNet"),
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
    assert threads == ("threads: 3" if ndnn._cpu.compiled.threads.has_openmp else "threads: 1 (built without OpenMP)")
    assert gpu == "GPU: none (CuPy is not installed)"
