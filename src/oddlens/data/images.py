"""The one reader of photos and masks, and the one way to list a folder of them."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from oddlens.errors import InputError, first_line
from oddlens.files import OUTPUT_MARK

MAX_PIXELS = 120_000_000
# HEIC is listed although Pillow cannot open it, so that such photos are reported instead of passed over.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff"}
    | {".bmp", ".gif", ".ppm", ".pgm", ".pnm", ".avif", ".heic", ".heif"}
)
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


def check_size(height: int, width: int, name: object) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise InputError(f"{name} is {width}x{height}, and an image may have 1 to {MAX_PIXELS:,} pixels: resize it.")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            check_size(image.height, image.width, path)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is too large: an image may have {MAX_PIXELS:,} pixels. Resize it.") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"Cannot read {path} (not a {', '.join(_FORMATS)} image): convert or remove it.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read {path} ({first_line(error)}): replace or remove it.") from error


def to_rgb(image: Image.Image) -> NDArray[np.uint8]:
    """Upright uint8 `[H,W,3]`. Alpha is dropped."""
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise InputError(f"{getattr(image, 'filename', 'The image')} has float pixels: save it with 8 or 16 bits.")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey to white instead of scaling it.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def read_image(path: Path) -> NDArray[np.uint8]:
    with _opened(path) as image:
        return to_rgb(image)


def read_mask(
    path: Path, image_path: Path | None = None, palette: Mapping[tuple[int, int, int], int] | None = None
) -> NDArray[np.integer]:
    """A mask's raw values `[H,W]`, turned upright with its photo. `palette` gives the value of each RGB colour."""
    with _opened(path) as mask:
        upright = ImageOps.exif_transpose(mask) if image_path is None else _follow(mask, path, image_path)
        values = np.array(upright.convert("RGBA") if palette and upright.mode == "P" else upright)
    if values.ndim == 3:
        values = values[..., 0] if values.shape[2] == 2 else _from_colours(values[..., :3], path, palette)
    if values.dtype.kind == "f":
        raise InputError(f"{path} has float pixels: save masks as 8-bit or 16-bit PNG.")
    return (values != 0).astype(np.uint8) if values.dtype == bool else values


def _follow(mask: Image.Image, path: Path, image_path: Path) -> Image.Image:
    with _opened(image_path) as photo:
        # PNG's getexif decodes the whole photo to look behind the pixels, where no camera or editor writes.
        orientation = Image.Image.getexif(photo).get(ExifTags.Base.Orientation, 1)
        sideways = orientation in (5, 6, 7, 8)
        # Pillow reports a TIFF's size as already turned.
        upright = photo.size[::-1] if sideways and photo.format != "TIFF" else photo.size
    stored = upright[::-1] if sideways else upright
    if mask.size == stored:
        mask.getexif().setdefault(ExifTags.Base.Orientation, orientation)
    mask = ImageOps.exif_transpose(mask)
    if mask.size != upright:
        raise InputError(
            f"Mask {path} is {mask.width}x{mask.height}, but its image {image_path.name} is "
            f"{upright[0]}x{upright[1]}: give masks at their image's size."
        )
    return mask


def _from_colours(
    colours: NDArray[np.uint8], path: Path, palette: Mapping[tuple[int, int, int], int] | None
) -> NDArray[np.integer]:
    grey = bool((colours[..., :1] == colours[..., 1:]).all())
    if grey and not palette:
        return colours[..., 0]
    codes, inverse = np.unique(colours.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1]), return_inverse=True)
    found = [(code >> 16, code >> 8 & 255, code & 255) for code in codes.tolist()]
    strangers = [colour for colour in found if colour not in (palette or {})]
    if palette and not strangers:
        return np.array([palette[colour] for colour in found], np.int32)[inverse].reshape(colours.shape[:2])
    if grey:
        return colours[..., 0]
    raise InputError(f"Mask {path} holds the colour {strangers[-1]}, which stands for no class: use class numbers.")


def list_images(folder: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Every image below `folder`, in natural order, less hidden and system files and oddlens's own outputs."""
    if not folder.is_dir():
        raise InputError(f"No folder at {folder}: check the path.")
    paths = []
    for parent, folders, files in os.walk(folder, onerror=_refuse_folder, followlinks=True):
        here = Path(parent)
        folders[:] = [name for name in folders if _worth_entering(here / name)]
        paths += [here / name for name in files if name[0] != "." and Path(name).suffix.lower() in suffixes]
    if not paths:
        raise InputError(f"No images in {folder}: give a folder that holds JPEG, PNG, WebP or TIFF files.")
    return sorted(paths, key=_natural)


def _worth_entering(folder: Path) -> bool:
    loops = folder.is_symlink() and any(folder.samefile(parent) for parent in folder.absolute().parents)
    return not (folder.name[0] == "." or folder.name in _SYSTEM_FOLDERS or (folder / OUTPUT_MARK).exists() or loops)


def _refuse_folder(error: OSError) -> None:
    raise InputError(f"Cannot list {error.filename} ({error.strerror}): check its permissions.") from error


def _natural(path: Path) -> tuple[str, str]:
    """frame2 before frame10, so that consecutive frames stay consecutive."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(24), "\0".join(path.parts)), str(path)
