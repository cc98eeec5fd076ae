"""Decodes TIFF. tifffile reads the structure and deep samples, and Pillow decodes the rest."""

import contextlib
import io
import itertools
from typing import Any

import numpy as np
import tifffile
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import COMPRESSION_INFO, TiffImageFile
from tifffile import PHOTOMETRIC

from foveate.core.notices import NoticeCode
from foveate.core.optional_imports import require_extra
from foveate.media import formats, limits, pixels
from foveate.media.colour_encoding import read_icc_encoding
from foveate.media.converters.images.decoder import ImageDecoder
from foveate.media.converters.images.pillow_decoder import is_dark

_SENSOR_PHOTOMETRICS = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
_GREY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_ALPHA_SAMPLES = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)
# tifffile decodes no compression, Deflate and PackBits without imagecodecs.
_BUILTIN_COMPRESSIONS = (1, 8, 32946, 32773)
# Pillow's wheels build libtiff without WebP.
_PILLOW_COMPRESSIONS = COMPRESSION_INFO.keys() - {tifffile.COMPRESSION.WEBP}
_MAX_DIRECTORIES = 10 * limits.MAX_PAGES


class TiffDecoder(ImageDecoder):
    """A TIFF file. Thumbnails, overviews and masks do not count as pages.

    Attributes:
        first_directory: The directory that has the file's camera tags.
        sensor_directory: The largest directory of camera sensor data, if the file is a raw photo.
        has_preview: Whether any directory has an image that is not sensor data.
    """

    def __init__(self, data: bytes) -> None:
        super().__init__()
        self._data = data
        self._pillow_file: TiffImageFile | None = None
        # These flags would make tifffile return frames without tags.
        file = tifffile.TiffFile(io.BytesIO(data), is_lsm=False, is_scanimage=False)
        self.first_directory: Any = file.pages.first
        directories: list[Any] = list(itertools.islice(file.pages, _MAX_DIRECTORIES))
        directories += itertools.islice(self.first_directory.pages or (), _MAX_DIRECTORIES)
        sensor = [page for page in directories if page.photometric in _SENSOR_PHOTOMETRICS]
        self.sensor_directory: Any = max(sensor, key=_count_pixels, default=None)
        images = [page for page in directories if page.photometric not in _SENSOR_PHOTOMETRICS]
        self.has_preview = bool(images)
        self._pages = [page for page in images if not page.is_reduced and not page.is_mask]
        if sensor or not self._pages:
            self._pages = [max(images or sensor, key=_count_pixels)]
        self.select_frame(0)

    def count_frames(self) -> int:
        for page in self._pages:
            limits.check_pixels(page.imagewidth, page.imagelength)
        return len(self._pages)

    def select_frame(self, index: int) -> None:
        self._page = page = self._pages[index]
        self.size = page.imagewidth, page.imagelength
        self.orientation = read_orientation(page)
        self.profile = page.iccprofile
        self.encoding = read_icc_encoding(self.profile)
        self.has_metadata |= any(name in page.tags for name in ("ExifTag", "GPSTag", "XMP"))

    def decode(self, scale: float) -> Image.Image:
        page = self._page
        no_data = _read_no_data(page)
        image = self._open_with_pillow() if no_data is None or page.bitspersample <= 8 else None
        if image is None:
            return self._decode_samples(no_data)
        if image.mode[0] == "I":
            return self._invert_if_needed(self.convert_samples(np.asarray(image)))
        if page.bitspersample == 16 and page.photometric == PHOTOMETRIC.RGB and is_dark(image):
            return self._decode_samples(no_data)  # Pillow retains only the high bytes.
        return pixels.convert_to_8_bit(image)

    def _open_with_pillow(self) -> Image.Image | None:
        """Decode the page with Pillow, or return None if Pillow would reject or misread it."""
        page = self._page
        if (
            page.is_subifd
            or page.sampleformat != tifffile.SAMPLEFORMAT.UINT
            or page.compression not in _PILLOW_COMPRESSIONS
            or page.dtype is None
            or page.dtype.itemsize > 2
            or _count_pixels(page) > 2 * pixels.MAX_PILLOW_PIXELS
            or any(sample not in _ALPHA_SAMPLES for sample in page.extrasamples)
            or (page.bitspersample == 16 and page.planarconfig == tifffile.PLANARCONFIG.SEPARATE)
        ):
            return None
        try:
            self._pillow_file = file = self._pillow_file or TiffImageFile(io.BytesIO(self._data))
            file.seek(page.index)
        except SyntaxError:  # Pillow has no mode for this layout.
            self._pillow_file = None
            return None
        # Pillow would apply the orientation while loading, but the caller applies it.
        file.getexif().pop(0x0112, None)
        file._size = self.size
        file.load()
        return file

    def _decode_samples(self, no_data: float | None) -> Image.Image:
        page = self._page
        is_rgb = page.photometric == PHOTOMETRIC.RGB or (
            page.photometric == PHOTOMETRIC.YCBCR and page.compression == tifffile.COMPRESSION.JPEG
        )
        is_palette = page.photometric == PHOTOMETRIC.PALETTE
        if not (is_rgb or is_palette or page.photometric in _GREY_PHOTOMETRICS):
            name = getattr(page.photometric, "name", page.photometric)
            raise formats.make_unsupported_error(
                f"TIFF with {page.bitspersample}-bit {name} samples"
            )
        # The axes are planes, depth, rows, columns and interleaved samples.
        volume = read_samples(page).reshape(page.shaped)
        bands = volume[0, 0] if len(volume) == 1 else np.moveaxis(volume[:, 0, :, :, 0], 0, -1)
        if is_palette:
            return Image.fromarray((page.colormap.T >> 8).astype(np.uint8)[bands[..., 0]])
        alpha = None
        if page.extrasamples and page.extrasamples[-1] in _ALPHA_SAMPLES:
            bands, alpha = bands[..., :-1], bands[..., -1]
        band_count = bands.shape[2]
        if band_count not in (1, 3) or page.imagedepth > 1:
            self.changes[NoticeCode.UNCONVERTED] = (
                f"Only the first of its {page.imagedepth} depth slices was converted."
                if page.imagedepth > 1
                else f"Only the first {3 if band_count > 3 else 1} of its {band_count} bands "
                "were converted."
            )
        colour = bands[..., :3] if band_count >= 3 else bands[..., 0]
        return self._invert_if_needed(self.convert_samples(colour, alpha, no_data))

    def _invert_if_needed(self, image: Image.Image) -> Image.Image:
        if self._page.photometric != PHOTOMETRIC.MINISWHITE or image.mode != "L":
            return image
        if message := self.changes.get(NoticeCode.TONE_MAPPED):
            self.changes[NoticeCode.TONE_MAPPED] = (
                f"{message} It was then inverted, as it declares."
            )
        return ImageOps.invert(image)


def read_samples(page: Any) -> Any:
    """Decode the samples of a tifffile `page` to an array.

    Raises:
        InvalidMediaError: If no decoder supports the page's compression.
        MissingExtraError: If the page needs imagecodecs, which is not installed.
    """
    compression = getattr(page.compression, "name", f"type {page.compression}")
    description = f"TIFF with {compression} compression and {page.bitspersample}-bit samples"
    is_packed = page.bitspersample not in (1, 8, 16, 32, 64, 128)
    if page.compression not in _BUILTIN_COMPRESSIONS or page.predictor > 2 or is_packed:
        with require_extra("imaging", f"Reading {description}"):
            import imagecodecs  # noqa: F401
    if page.compression not in tifffile.TIFF.DECOMPRESSORS or page.dtype is None:
        raise formats.make_unsupported_error(description)
    return page.asarray(maxworkers=1)


def read_orientation(page: Any) -> int:
    """Return the EXIF orientation of a tifffile `page`, from 1 to 8."""
    orientation = page.tags.valueof("Orientation")
    return int(orientation) if orientation in range(1, 9) else 1


def _read_no_data(page: Any) -> float | None:
    with contextlib.suppress(ValueError):
        return float(page.tags.valueof("GDAL_NODATA", "").replace(",", "."))
    return None


def _count_pixels(page: Any) -> int:
    return int(page.imagewidth * page.imagelength)
