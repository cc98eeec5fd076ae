"""Mixes audio channels to mono, so that no channel cancels another."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

Block = NDArray[np.float32]
"""Consecutive samples. Before mixing, the second axis is the channel."""

# A channel is inverted if its correlation with the other channels is below this.
_MIN_CORRELATION = -0.4
_CROSSFADE_SAMPLES = 80
# The fraction of the channels' energy below which their plain sum counts as cancelled.
_MIN_RETAINED_ENERGY = 0.2
_SILENT_POWER = 1e-6


def mix_channels(blocks: Iterable[Block]) -> Iterator[Block]:
    """Mix each of `blocks` to mono, at the level of its loudest channel.

    A microphone or cable with reversed polarity makes a plain average silent, so a channel that
    opposes the others is inverted first. Every channel contributes, the LFE channel included.
    """
    signs = weights = np.ones(0, np.float32)
    for block in blocks:
        if block.shape[1] == 1:
            yield block[:, 0]
            continue
        if is_new_layout := len(signs) != block.shape[1]:
            signs = np.ones(block.shape[1], np.float32)
        products = block.T @ block
        # Starting from the previous signs prevents them from alternating between blocks.
        for channel in reversed(range(len(signs))):
            others = signs * (np.arange(len(signs)) != channel)
            energy = products[channel, channel] * max(0, others @ products @ others)
            if signs[channel] * (products[channel] @ others) < _MIN_CORRELATION * energy**0.5:
                signs[channel] *= -1
        total = block @ signs
        gain = min(1, (products.diagonal().max() / max(total @ total, 1e-12)) ** 0.5)
        gain = min(gain, 1 / max(1, np.abs(total).max()))
        mono = total * np.float32(gain)
        if not is_new_layout:
            fade = np.linspace(1, 0, _CROSSFADE_SAMPLES, dtype=np.float32)[: len(mono)]
            mono[: len(fade)] += fade * (block[: len(fade)] @ weights - mono[: len(fade)])
        weights = signs * np.float32(gain)
        yield mono


def has_cancelling_channels(blocks: Iterable[Block]) -> bool:
    """Return whether a plain average of the channels would silence over a tenth of the audio."""
    audible_count = cancelled_count = 0
    for block in blocks:
        if (energy := np.vdot(block, block)) > _SILENT_POWER * block.size:
            total = block @ np.ones(block.shape[1], np.float32)
            audible_count += 1
            cancelled_count += int(total @ total < _MIN_RETAINED_ENERGY * energy)
    return cancelled_count * 10 > audible_count
