"""Maps high-bit-depth, floating-point and HDR samples to 8 bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveate.media.colour_encoding import PQ, ColourEncoding

Samples = NDArray[Any]

# Values that geospatial software writes for missing data, often without declaring them.
_NO_DATA_SENTINELS = (-9999, -32767, -32768, -99999, -999999, -(2**31), 1 - 2**31)
_MAX_VALID_MAGNITUDE = 1e30
_BLOCK_SAMPLES = 2**22
_PERCENTILE_SAMPLES = 2**20
# The range excludes outliers, such as hot pixels, if they widen it by more than this factor.
_MAX_OUTLIER_FACTOR = 8

_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408.
_PQ_M1, _PQ_M2 = 2610 / 16384, 2523 / 32
_PQ_C1, _PQ_C2, _PQ_C3 = 107 / 128, 2413 / 128, 2392 / 128
# Matrices from linear BT.709, Display P3 and BT.2020 to linear sRGB, by their code in H.273.
_P3_TO_SRGB = ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0982))
_BT2020_TO_SRGB = (
    (1.6605, -0.5876, -0.0729),
    (-0.1246, 1.1329, -0.0083),
    (-0.0182, -0.1006, 1.1188),
)
_SRGB_MATRICES: dict[int, Any] = {1: np.eye(3), 11: _P3_TO_SRGB, 12: _P3_TO_SRGB}


def scale_to_8_bit(samples: Samples, no_data: float | None = None) -> tuple[Samples, str]:
    """Scale samples linearly from their valid range to the range 0 to 255.

    Args:
        samples: An array of rows, with a last axis for the channels if it is in colour.
        no_data: The declared value of missing samples. These, NaN and infinities become 0.

    Returns:
        The 8-bit array, and a change message, which is empty if the range is the data type's own.
    """
    if samples.dtype.kind in "bc":
        samples = np.abs(samples) if samples.dtype.kind == "c" else samples * np.uint8(255)
    if samples.dtype == np.uint8:
        return samples, ""
    output = np.zeros(samples.shape, np.uint8)
    # Blocks of rows bound the size of the temporary arrays.
    row_count = max(1, _BLOCK_SAMPLES // samples[0].size)
    blocks = [slice(top, top + row_count) for top in range(0, len(samples), row_count)]
    extrema, subsets, valid_count = [], [], 0
    for block in blocks:
        if (valid := samples[block][_get_valid_mask(samples[block], no_data)]).size:
            extrema += [float(valid.min()), float(valid.max())]
            subsets.append(valid[:: samples.size // _PERCENTILE_SAMPLES | 1].astype(np.float64))
            valid_count += valid.size
    if not valid_count:
        return output, "It has no valid samples, and was sent as a black image."
    low, high = _choose_range(samples, min(extrema), max(extrema), np.concatenate(subsets))
    for block in blocks:
        values = np.where(_get_valid_mask(samples[block], no_data), samples[block], np.float64(low))
        output[block] = np.rint((values.clip(low, high) - low) * (255 / (high - low)))
    if (low, high) == (0, 65535) and valid_count == samples.size:
        return output, ""
    message = f"Its values from {low:.7g} to {high:.7g} were scaled to the range black to white."
    if low > min(extrema) or high < max(extrema):
        message += f" Outliers, from {min(extrema):.7g} to {max(extrema):.7g}, were clipped."
    if valid_count < samples.size:
        message += " Samples without data are black."
    return output, message


def _get_valid_mask(samples: Samples, no_data: float | None) -> Samples:
    mask = np.ones(samples.shape, bool)
    if samples.dtype.kind == "f":
        mask = np.abs(samples) < np.float64(_MAX_VALID_MAGNITUDE)
    if no_data is not None:
        # The comparison rounds `no_data` to the precision of the samples, as their writer did.
        with np.errstate(over="ignore"):
            mask &= samples != no_data
    elif samples.dtype.kind != "u":
        mask &= ~np.isin(samples, _NO_DATA_SENTINELS)
    return mask


def _choose_range(
    samples: Samples, low: float, high: float, subset: Samples
) -> tuple[float, float]:
    """Return the values that become black and white, given the extrema of the valid samples."""
    inner_low, inner_high = map(float, np.percentile(subset, (0.1, 99.9), method="nearest"))
    if 0 < (inner_high - inner_low) * _MAX_OUTLIER_FACTOR < high - low:
        low, high = inner_low, inner_high
    is_float = samples.dtype.kind == "f"
    # Subtracting the minimum would change the hues of a colour image.
    if samples.ndim == 3 or low == high:
        low = min(low, 0)
    elif is_float:
        return low, high
    # An image that spans over a quarter of the nominal range is already exposed for display.
    nominal_high = 1 if is_float else 65535
    if low >= 0 and high <= nominal_high < 4 * (high - low):
        return 0, nominal_high
    return low, high if high > low else low + 1


def tone_map(image: Image.Image, encoding: ColourEncoding) -> Image.Image:
    """Convert an HDR image to sRGB, compressing its highlights with the curve of ITU-R BT.2390.

    Args:
        image: The 8-bit HDR signal.
        encoding: Its encoding. Unspecified primaries are treated as BT.2020.
    """
    codes, signal = np.asarray(image.convert("RGB")), np.linspace(0, 1, 256, dtype=np.float32)
    if encoding.transfer == PQ:
        nits = _decode_pq(signal)[codes]
    else:
        # The inverse OETF of HLG, then its OOTF for a display of 1,000 nits (ITU-R BT.2100).
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, highlights)[codes]
        luminance = scene @ np.array((0.2627, 0.678, 0.0593), np.float32)
        nits = 1000 * scene * luminance[..., None] ** 0.2
    matrix = np.array(_SRGB_MATRICES.get(encoding.primaries, _BT2020_TO_SRGB), np.float32)
    nits = (nits @ matrix.T).clip(1e-6, None)
    # One gain for all channels of a pixel preserves its hue.
    brightest = np.maximum(np.maximum(nits[..., 0], nits[..., 1]), nits[..., 2])
    gain = _compress_highlights(brightest) / brightest / _REFERENCE_WHITE_NITS
    linear = (nits * gain[..., None]).clip(0, 1)
    srgb = np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)
    output = Image.fromarray(np.rint(srgb * 255).astype(np.uint8))
    if image.mode == "RGBA":
        output.putalpha(image.getchannel("A"))
    return output


def _compress_highlights(nits: Samples) -> Samples:
    """Map the brightest value of `nits` to reference white, leaving the dark values unchanged."""
    if nits.max() <= _REFERENCE_WHITE_NITS * 1.01:
        return nits
    signal = _encode_pq(nits)
    peak, white = float(signal.max()), float(_encode_pq(np.array(_REFERENCE_WHITE_NITS)))
    knee = 1.5 * white - 0.5 * peak
    # This is the standard's Hermite spline, which simplifies to a cubic for this knee.
    shoulder = white - (white - knee) * ((peak - signal) / (peak - knee)) ** 3
    return _decode_pq(np.where(signal > knee, shoulder, signal))


def _decode_pq(signal: Samples) -> Samples:
    power = signal ** (1 / _PQ_M2)
    ratio = np.maximum(power - _PQ_C1, 0) / (_PQ_C2 - _PQ_C3 * power)
    return np.asarray(10_000 * ratio ** (1 / _PQ_M1))


def _encode_pq(nits: Samples) -> Samples:
    power = (nits / 10_000) ** _PQ_M1
    return np.asarray(((_PQ_C1 + _PQ_C2 * power) / (1 + _PQ_C3 * power)) ** _PQ_M2)


def scale_by_type(samples: Samples) -> Samples:
    """Scale `samples` from the range of their type, which is 0 to 1 for floats, to 8 bits."""
    maximum = np.iinfo(samples.dtype).max if samples.dtype.kind in "iu" else 1
    return np.asarray(
        np.nan_to_num(samples * np.float32(255 / maximum)).clip(0, 255).round(), np.uint8
    )
