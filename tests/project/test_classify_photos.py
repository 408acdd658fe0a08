"""How `classify` reads and prepares photos of every kind."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from commands import PREPROCESSING, SAMPLE
from ndnn._cli.config import read_preprocessing
from ndnn._cli.errors import UserError

LEVEL = 1 / 255 / 0.224  # one grey level, once normalised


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


def write_png(path, samples, **chunks):
    """Grey or colour samples of 8 or 16 bits, as (height, width, channels), after further chunks."""
    height, width, channels = samples.shape
    header = struct.pack(">IIBBxxx", width, height, 8 * samples.itemsize, {1: 0, 3: 2}[channels])
    rows = b"".join(b"\0" + row.astype(samples.dtype.newbyteorder(">")).tobytes() for row in samples)
    with path.open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for name, data in {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}.items():
            body = name.encode() + data
            file.write(struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body)))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("dtype", "key"), [(np.uint8, 0x12), (np.uint16, 0x1234), (np.uint16, 0)])
def test_just_the_transparent_colour_is_laid_over_white(tmp_path, dtype, key, channels):
    samples = np.full((30, 30, channels), key, dtype)
    samples[:, 10:20, -1] += 1  # of 16 bits, only the low byte differs
    samples[:, 20:] = 0x3434 & np.iinfo(dtype).max
    write_png(tmp_path / "keyed.png", samples, tRNS=struct.pack(">H", key) * channels)
    clean = (samples >> 8 * (samples.itemsize - 1)).astype(np.uint8)
    clean[:, :10] = 255
    write_png(tmp_path / "clean.png", clean)
    np.testing.assert_array_equal(*(PREPROCESSING.read(tmp_path / name) for name in ("keyed.png", "clean.png")))


@pytest.mark.parametrize(("chunk", "start"), [("zTXt", b"a\0\0"), ("iTXt", b"a\0\1\0\0\0"), ("iCCP", b"a\0\0")])
def test_large_compressed_metadata_is_no_obstacle(photo, tmp_path, chunk, start):
    write_png(tmp_path / "photo.png", np.asarray(photo), **{chunk: start + zlib.compress(b"x" * 5_000_000)})
    np.testing.assert_array_equal(PREPROCESSING.read(tmp_path / "photo.png"), PREPROCESSING.read(SAMPLE))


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
