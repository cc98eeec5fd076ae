"""Token counts, and the record of one request's usage."""

import operator

from msgspec import Struct
from msgspec.structs import astuple


class Usage(Struct, frozen=True, omit_defaults=True):
    """Token counts, with the same meaning for every vendor. Instances can be added.

    The counts from `reasoning_tokens` onward are 0 if the vendor does not report them.

    Attributes:
        input_tokens: Input that was neither read from the prompt cache nor written to it.
        output_tokens: All output, including reasoning.
        cache_read_input_tokens: Input that was read from the prompt cache.
        cache_creation_input_tokens: Input that was written to the prompt cache.
        reasoning_tokens: The part of `output_tokens` that was reasoning.
        cache_creation_1h_tokens: The part of `cache_creation_input_tokens` with a 1-hour lifetime.
        input_audio_tokens: The part of `total_input_tokens` that was audio.
        input_image_tokens: The part of `total_input_tokens` that was images.
        input_video_tokens: The part of `total_input_tokens` that was video.
        cache_read_audio_tokens: The part of `cache_read_input_tokens` that was audio.
        cache_read_image_tokens: The part of `cache_read_input_tokens` that was images.
        cache_read_video_tokens: The part of `cache_read_input_tokens` that was video.
        output_audio_tokens: The part of `output_tokens` that was audio.
        output_image_tokens: The part of `output_tokens` that was images.
        web_searches: The searches by the vendor's tool, which have a fee.
        code_containers: The code sandboxes that were started, if the vendor has a fee for each.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    reasoning_tokens: int = 0
    cache_creation_1h_tokens: int = 0
    input_audio_tokens: int = 0
    input_image_tokens: int = 0
    input_video_tokens: int = 0
    cache_read_audio_tokens: int = 0
    cache_read_image_tokens: int = 0
    cache_read_video_tokens: int = 0
    output_audio_tokens: int = 0
    output_image_tokens: int = 0
    web_searches: int = 0
    code_containers: int = 0

    @property
    def total_input_tokens(self) -> int:
        """All input, cached or not."""
        return self.input_tokens + self.cache_read_input_tokens + self.cache_creation_input_tokens

    @property
    def total_tokens(self) -> int:
        """All input and output."""
        return self.total_input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.add, astuple(self), astuple(other)))


class UsageRecord(Struct, frozen=True, omit_defaults=True):
    """The usage of one request.

    Attributes:
        vendor: The vendor that served the request.
        model: The model's name.
        at: The Unix time of the reply, which selects the published price.
        usage: The token counts, or None if the vendor reported none.
        cost_usd: The cost from the vendor or the agent's `PriceTable`. If it is None, the
            published price is looked up when the cost is read.
    """

    vendor: str
    model: str
    at: float
    usage: Usage | None = None
    cost_usd: float | None = None
