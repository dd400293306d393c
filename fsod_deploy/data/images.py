"""Images as people see them: upright, in 8-bit RGB. Export copies this file into the Triton steps."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from ..errors import ImageError

ImageSource = str | os.PathLike[str] | bytes | bytearray | Image.Image | NDArray[np.uint8]

MAX_PIXELS = 80_000_000
MAX_SENT_BYTES = 64_000_000  # of one image in a request
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")
SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"})

# A reduced JPEG may have this share of the needed side. A quarter of 12 megapixels is 756 high, and OWL-ViT needs 768.
_ENOUGH = 0.97

# By EXIF orientation. Pillow's exif_transpose also writes the EXIF block again, and fails on any mistyped tag in it.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Size(NamedTuple):
    height: int
    width: int


def path_of(source: object) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def check_image(source: object) -> None:
    """Refuse what cannot be one image, without reading it."""
    if isinstance(source, list | tuple):
        raise ImageError(f"One image is needed, and this is a {type(source).__name__}. For several, use predict_batch.")
    if not isinstance(source, str | os.PathLike | bytes | bytearray | Image.Image | np.ndarray):
        raise ImageError(
            f"An image is a path, encoded bytes, a PIL image or a uint8 numpy array; got {type(source).__name__}."
        )
    if (path := path_of(source)) and os.path.isdir(path):  # noqa: PTH112 (a name may be too long)
        raise ImageError(f"{path} is a folder. Give one image, or give the folder to fsod_deploy.predict.", path=path)


def check_length(length: int, path: str | None = None) -> None:
    if length > MAX_SENT_BYTES:
        problem = f"has more than {MAX_SENT_BYTES:,} bytes, which a server refuses. Send it as a JPEG."
        raise ImageError(f"{path or 'The image'} {problem}", path=path)


def upright_size(source: ImageSource) -> Size:
    """The size after EXIF rotation, read from the header."""
    with _opened(source) as image:
        return _upright(image, Size(image.height, image.width))


def exif_orientation(source: ImageSource) -> int:
    """How the stored pixels are turned: EXIF's 1 (upright) to 8."""
    with _opened(source) as image:
        return _orientation(image)


def frame_count(source: ImageSource) -> int:
    """The frames of an animation, or the pages of a TIFF. Only the first is read as the image."""
    with _opened(source) as image:
        return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # a camera's JPEG with its preview


def read_image(
    source: ImageSource, needed: Callable[[Size], Size] | None = None, resample: str = "bilinear"
) -> tuple[Image.Image, Size]:
    """Decode an image, and return it with its full upright size.

    `needed` maps that size to the one that the caller will use. A JPEG of about twice that or more is then
    decoded at a half, a quarter or an eighth, which is several times faster, and comes back at the needed size.
    """
    with _opened(source) as image:
        stored = image.size
        size = _upright(image, Size(image.height, image.width))
        turn = _TRANSPOSES.get(_pending_orientation(image))
        if needed is not None and image is not source:
            least = _upright(image, needed(size))[::-1]
            draft = image.draft(None, (ceil(least[0] * _ENOUGH), ceil(least[1] * _ENOUGH)))
            if draft and image.size != stored:  # its last row and column may reach beyond the image
                image = image.resize(least, Image.Resampling[resample.upper()], draft[1])
        upright = _as_rgb(image.copy() if turn is None else image.transpose(turn))
        upright.info = {}  # its orientation would turn it again when it is read once more
        return upright, size


@contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    check_image(source)
    path = path_of(source)
    name = path or "The image"
    too_large = f"{name} has more than {MAX_PIXELS:,} pixels. Scale it down."
    try:
        if isinstance(source, Image.Image | np.ndarray):
            image = source if isinstance(source, Image.Image) else _from_array(source)
            if not image.width * image.height:
                raise ImageError("The image has no pixels.")
            yield image
            return
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that EXIF turns on its side.
        with (
            io.BytesIO(source) if isinstance(source, bytes | bytearray) else Path(source).open("rb") as file,
            Image.open(file, formats=FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise ImageError(too_large, path=path)
            yield image
    except FileNotFoundError:
        raise ImageError(f"{name} does not exist. Check the path.", path=path, missing=True) from None
    except Image.DecompressionBombError:
        raise ImageError(too_large, path=path) from None
    except UnidentifiedImageError:
        raise ImageError(f"{name} is not an image in one of these formats: {', '.join(FORMATS)}.", path=path) from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow raises all three for damaged files
        raise ImageError(f"{name} cannot be read ({error}). Replace it with a whole copy.", path=path) from None


def _from_array(array: NDArray[Any]) -> Image.Image:
    if array.dtype != np.uint8 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise ImageError(
            f"An image array must be uint8, height x width x RGB; this one is {array.dtype} {array.shape}."
        )
    return Image.fromarray(array)


def _orientation(image: Image.Image) -> int:
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _pending_orientation(image: Image.Image) -> int:
    """Pillow turns a TIFF upright by itself."""
    return 1 if image.format == "TIFF" else _orientation(image)


def _upright(image: Image.Image, size: Size) -> Size:
    return Size(size.width, size.height) if _pending_orientation(image) >= 5 else size


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
