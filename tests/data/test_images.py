import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from toys import frame, watching, write_frames

from oddlens.data.images import list_images, read_image, read_mask
from oddlens.errors import InputError

PICTURE = np.zeros((24, 40, 3), np.uint8) + np.array([200, 120, 40], np.uint8)
PICTURE[:8, :16] = (20, 60, 220)
GREY = PICTURE[..., 0]
# How each EXIF orientation stores an upright picture.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def save_turned(pixels, path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(STORED[orientation](pixels)).save(path, exif=exif, quality=100, subsampling=0, lossless=True)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_rotated_photo_comes_out_upright_and_its_mask_follows(tmp_path, orientation, suffix):
    photo, mask = tmp_path / f"a.{suffix}", tmp_path / "mask.png"
    save_turned(PICTURE, photo, orientation)
    Image.fromarray(STORED[orientation](GREY)).save(mask)
    np.testing.assert_allclose(read_image(photo), PICTURE, atol=3)
    np.testing.assert_array_equal(read_mask(mask, photo), GREY)


def test_a_mask_drawn_on_the_upright_photo_is_not_turned_again(tmp_path):
    save_turned(PICTURE, tmp_path / "a.jpg", 6)
    Image.fromarray(GREY).save(tmp_path / "mask.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.png", tmp_path / "a.jpg"), GREY)


@pytest.mark.parametrize(
    ("mode", "name", "kind"),
    [
        ("RGBA", "a.png", "PNG"),
        ("P", "a.png", "PNG"),
        ("CMYK", "a.jpg", "JPEG"),
        ("CMYK", "a.tif", "TIFF"),
        ("RGB", "a.TIFF", "TIFF"),
        ("RGB", "a.webp", "WEBP"),
        ("RGB", "a.png", "JPEG"),
        ("RGB", "a.JPG", "PNG"),
    ],
)
def test_every_colour_format_gives_the_same_pixels(tmp_path, mode, name, kind):
    settings = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(kind, {})
    Image.fromarray(PICTURE).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name, kind, **settings)
    [path] = list_images(tmp_path)
    np.testing.assert_allclose(read_image(path), PICTURE, atol=3)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
@pytest.mark.parametrize("grey", [GREY, GREY.astype(np.uint16) * 257], ids=["8-bit", "16-bit"])
def test_greyscale_keeps_its_levels(tmp_path, grey, name):
    Image.fromarray(grey).save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), GREY[..., None].repeat(3, 2))


def test_masks_keep_their_values(tmp_path):
    values = np.array([[0, 1], [2, 255]], np.uint8)
    palette = Image.fromarray(values)
    palette.putpalette(np.random.default_rng(0).bytes(768))
    colours = {(0, 0, 0): 0, (255, 0, 0): 1, (0, 9, 0): 2, (1, 2, 3): 255}
    kinds = {
        "palette": palette,
        "16-bit": Image.fromarray(values.astype(np.uint16)),
        "grey as RGB": Image.fromarray(values).convert("RGB"),
        "colours": Image.fromarray(np.array(list(colours), np.uint8).reshape(2, 2, 3)),
    }
    for kind, mask in kinds.items():
        mask.save(tmp_path / "mask.png")
        found = read_mask(tmp_path / "mask.png", palette=colours if kind == "colours" else None)
        np.testing.assert_array_equal(found, values)


@pytest.mark.parametrize("size", [(1, 1), (3, 1001), (4320, 7680)])
def test_tiny_odd_and_8k_frames_get_a_map_of_their_size(size):
    assert watching()(np.zeros((*size, 3), np.uint8)).score.shape == (1, *size)


def test_folders_are_listed_in_natural_order_without_system_files(tmp_path):
    wanted = ["[x] é 路/a b.png", "f2.png", "f10.jpg", "f10.png", "sub/f2.png"]
    write_frames(tmp_path, dict.fromkeys([*wanted, ".hidden/a.png", "._f2.png", "__MACOSX/a.png"], frame()))
    (tmp_path / "Thumbs.db").touch()
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    assert [path.relative_to(tmp_path).as_posix() for path in list_images(tmp_path)] == wanted


@pytest.mark.parametrize("kept", [0, 10, 700])
def test_a_broken_photo_is_named(tmp_path, kept):
    path = write_frames(tmp_path, {"a.jpg": frame()}) / "a.jpg"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"Cannot read .*a\.jpg"):
        read_image(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header_alone(tmp_path, side):
    path = write_frames(tmp_path, {"a.png": frame()}) / "a.png"
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(InputError, match="120,000,000 pixels"):
        read_image(path)
