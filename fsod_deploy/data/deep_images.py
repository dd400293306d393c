"""Images of more than 8 bits a sample, as thermal cameras, satellites and scanners give them.

Their values seldom fill the type's range, so they are stretched from the image's least value to its greatest.
Pillow keeps only the high byte of such colours, and opens few kinds of TIFF; tifffile and imagecodecs read these.
Export copies this file into the Triton steps.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_VALUES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class DeepImage:
    """A file's header. `decode` gives its pixels in 8 bits, as they are stored."""

    width: int
    height: int
    pixel_bytes: int
    n_frames: int
    orientation: int
    decode: Callable[[], Image.Image]
    tile_pixels: int = 0


def deep_tiff(file: IO[bytes]) -> DeepImage | None:
    """None for a TIFF that is not grey or RGB. Also for those of 8 bits that Pillow does not open."""
    import tifffile

    file.seek(0)
    tiff = tifffile.TiffFile(file, name="the TIFF")
    page, kinds = tiff.pages.first, tifffile.PHOTOMETRIC
    if page.photometric not in (kinds.MINISWHITE, kinds.MINISBLACK, kinds.RGB) or page.dtype is None:
        return None
    if page.dtype.kind not in "uif" or page.imagedepth != 1:
        return None
    alpha = bool(page.extrasamples) and page.extrasamples[-1] != tifffile.EXTRASAMPLE.UNSPECIFIED
    bands = 3 if page.photometric == kinds.RGB else page.samplesperpixel - alpha

    def decode() -> Image.Image:
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [separate bands, H, W, interleaved bands]
        values = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
        missing = float(page.tags.valueof("GDAL_NODATA", "nan"))
        grey_or_rgb = stretched(values[..., :bands], missing, invert=page.photometric == kinds.MINISWHITE)
        return _with_alpha(grey_or_rgb, values[..., -1]) if alpha else grey_or_rgb

    if bands not in (1, 3):
        raise Bands(bands)
    frames = sum(not getattr(each, "is_reduced", False) for each in tiff.pages)  # not the levels of a pyramid
    pixel_bytes = page.samplesperpixel * page.dtype.itemsize
    orientation = page.tags.valueof("Orientation", 1)
    size = int(page.imagewidth), int(page.imagelength)
    return DeepImage(*size, pixel_bytes, frames, orientation, decode, int(page.tilewidth) * int(page.tilelength))


class Bands(Exception):
    """A file has this many bands, and does not say which are red, green and blue."""


def deep_png(file: IO[bytes], header: Image.Image, orientation: int) -> DeepImage:
    def decode() -> Image.Image:
        import imagecodecs

        file.seek(0)
        values = np.atleast_3d(imagecodecs.png_decode(file.read()))
        alpha = values.shape[2] in (2, 4)
        return _with_alpha(stretched(values[..., :-1]), values[..., -1]) if alpha else stretched(values)

    return DeepImage(*header.size, 2 * len(header.getbands()), getattr(header, "n_frames", 1), orientation, decode)


def stretched(values: NDArray[Any], missing: float = np.nan, *, invert: bool = False) -> Image.Image:
    """`values` is [H, W, 1 or 3]. Those that are `missing` or not finite become black."""

    def known(strip: NDArray[Any]) -> NDArray[np.bool_]:
        as_stored = values.dtype.type(missing) if values.dtype.kind == "f" else missing
        return np.isfinite(strip) & (strip != as_stored)

    low, high = np.inf, -np.inf
    for rows in _strips(values):
        if (some := values[rows][known(values[rows])]).size:
            low, high = min(low, float(some.min())), max(high, float(some.max()))
    if low >= high or values.dtype == np.uint8:  # these keep their brightness
        low, high = 0, _full_scale(values)
    if invert:
        low, high = high, low
    levels = np.empty(values.shape, np.uint8)
    for rows in _strips(values):
        scaled = (values[rows].astype(np.float64) - low) * (255 / (high - low))
        levels[rows] = np.where(known(values[rows]), scaled, 0).clip(0, 255).round()
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)


def _with_alpha(image: Image.Image, alpha: NDArray[Any]) -> Image.Image:
    """A band whose greatest value is no full scale, such as 4095, is not an opacity, whatever the file calls it."""
    if (opaque := float(np.nanmax(alpha))) not in (1, *(2**bits - 1 for bits in range(8, 17))):
        return image
    opacity = np.empty(alpha.shape, np.uint8)
    for rows in _strips(alpha):
        opacity[rows] = (np.nan_to_num(alpha[rows] / opaque).clip(0, 1) * 255).round()
    image.putalpha(Image.fromarray(opacity))
    return image


def _full_scale(values: NDArray[Any]) -> float:
    return 1 if values.dtype.kind == "f" else min(np.iinfo(values.dtype).max, 65535)


def _strips(values: NDArray[Any]) -> Iterator[slice]:
    """Few enough rows at a time that their copies take little memory."""
    rows = max(1, _VALUES_AT_ONCE // values[0].size)
    return (slice(start, start + rows) for start in range(0, len(values), rows))
