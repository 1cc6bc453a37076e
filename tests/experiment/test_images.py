"""Which images a folder holds, and which pixels they have."""

import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from nni_compress import ConfigError
from nni_compress.experiment.data.images import ImageFiles, list_images
from nni_compress.experiment.data.loading import load_data


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2)).save(root / name)


def test_folders_that_differ_in_case_are_two_classes(tmp_path):
    make(tmp_path, "A/1.png", "a/2.png", "b/3.png")
    if (tmp_path / "B").exists():
        pytest.skip("this file system ignores case")
    data = load_data(
        dict.fromkeys(["train", "validation", "test"], str(tmp_path)) | {"batch_size": 4}
    )
    assert (data.classes, data.train.fetch.labels.tolist()) == (["A", "a", "b"], [0, 1, 2])


def test_links_are_followed_once_and_never_upwards(tmp_path):
    make(tmp_path, "im/a/1.png", "im/a/x/2.png", "im/a/x.png", "more/3.png", "other/4.png")
    links = {"im/a/m": "more", "im/a/n": "more", "im/a/alias": "im/a/x", "im/b": "other"}
    loops = {"im/a/x/up": "im/a", "im/a/root": "im", "more/back": "im/a", "more/top": "."}
    for link, target in (links | loops).items():
        (tmp_path / link).symlink_to(tmp_path / target)
    found = [
        Path(row.input).relative_to(tmp_path / "im") for row in list_images(tmp_path / "im", {})
    ]
    assert list(map(str, found)) == ["a/1.png", "a/m/3.png", "a/x/2.png", "a/x.png", "b/4.png"]


@pytest.mark.parametrize("target", ["gone", "link"])
def test_a_broken_link_is_an_error(tmp_path, target):
    make(tmp_path, "a/1.png")
    (tmp_path / "a/link").symlink_to(target)
    with pytest.raises(ConfigError, match="can't read .*link"):
        list_images(tmp_path, {})


def test_a_table_finds_names_in_either_unicode_form(tmp_path):
    make(tmp_path, "é.png", "o\u0308.png")
    (tmp_path / "t.csv").write_text("path,label\ne\u0301.png,0\nö.png,1", encoding="utf-8")
    assert len(list_images(tmp_path / "t.csv", {})) == 2


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "class").mkdir()
    return tmp_path / "class"


def red_of(folder):
    files = ImageFiles(
        list_images(folder.parent, {}), torch.zeros(1), lambda x: torch.tensor(np.array(x))
    )
    return files(torch.tensor([0]))[0][0, :, :, 0].tolist()


@pytest.mark.parametrize(
    ("mode", "pixels", "options"),
    [
        ("RGBA", [(0, 0, 0, 0), (9, 0, 0, 255)], {}),
        ("LA", [(0, 0), (9, 255)], {}),
        ("L", [0, 9], {"transparency": 0}),
        ("RGB", [(0, 0, 0), (9, 0, 0)], {"transparency": (0, 0, 0)}),
        ("I;16", [0, 9 * 257], {"transparency": 0}),
    ],
)
def test_what_is_transparent_becomes_white(folder, mode, pixels, options):
    image = Image.new(mode, (2, 1))
    image.putdata(pixels)
    image.save(folder / "a.png", **options)
    assert red_of(folder) == [[255, 9]]


@pytest.mark.parametrize("mode", ["1", "P", "CMYK", "LAB"])
def test_opaque_images_are_as_pillow_converts_them(folder, mode):
    image = Image.linear_gradient("L").convert("RGB").convert(mode)
    image.save(folder / "a.tif")
    assert red_of(folder) == np.array(image.convert("RGB"))[..., 0].tolist()


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "gif", "tif", "webp"])
def test_a_truncated_image_is_found_at_the_start(folder, suffix):
    Image.effect_noise((200, 200), 50).save(path := folder / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ConfigError, match=f"can't read the image .*a.{suffix}"):
        list_images(folder.parent, {})


def directory(tags):
    entries = b"".join(struct.pack("<HHII", *tag) for tag in tags)
    return struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    ("bits", "photometric", "data"),
    [(12, 1, b"\xff\xf3\x33\0\0"), (16, 0, b"\0\0\xcc\xcc"), (8, 0, b"\0\xcc")],
)
def test_a_tiffs_depth_and_polarity_are_applied(folder, bits, photometric, data):
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 1, 279: len(data)}
    start = b"II*\0" + struct.pack("<I", 8 + len(data)) + data
    (folder / "a.tif").write_bytes(start + directory([(k, 4, 1, v) for k, v in tags.items()]))
    assert red_of(folder) == [[255, 51]]


@pytest.mark.parametrize(
    ("exif", "expected"),
    [
        (b"garbage!garbage", [[1, 2]]),
        (b"II*\0", [[1, 2]]),
        (b"II*\0\x08\0\0\0" + directory([(274, 3, 1, 8)]), [[2], [1]]),
        (b"II*\0\x08\0\0\0" + directory([(274, 3, 1, 6), (282, 2, 3, 0x3237)]), [[1], [2]]),
    ],
)
def test_the_orientation_is_applied_whatever_the_other_tags(folder, exif, expected):
    Image.fromarray(np.uint8([[1, 2]])).save(folder / "a.png", exif=b"Exif\0\0" + exif)
    assert red_of(folder) == expected
