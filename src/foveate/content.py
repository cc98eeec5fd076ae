"""Prepares files for a model without an agent, for programs that call a vendor's SDK."""

from dataclasses import dataclass, field
from typing import Any

from foveate.attachments.constraints import ModelConstraints
from foveate.attachments.large_files.previews import NO_FILE_TOOLS, FileTools
from foveate.attachments.pipeline import AttachmentPipeline
from foveate.concurrency.background_loop import run_blocking
from foveate.core.entries import RunStarted
from foveate.core.messages import Message, UserInput, to_contents
from foveate.core.notices import Notice
from foveate.core.policy import MediaPolicy
from foveate.core.profile import Profile
from foveate.core.request import Media, Provider, Request, Turn
from foveate.llm.content_blocks import encode_content_blocks, get_offline_profile
from foveate.request.builder import RequestBuilder
from foveate.request.header import RequestHeader
from foveate.run.run_input import RunInput


@dataclass(frozen=True, slots=True)
class PreparedContent:
    """The content of one user message, converted and fitted for one model.

    Each `to_*` method returns the blocks that an `Agent` sends in that API format. It raises
    `UnsupportedModalityError` if the format has no block for a part, as Anthropic's has none for
    audio that was prepared for Gemini.

    Attributes:
        parts: The vendor-neutral content: text, and each `Media` after its label.
        notices: Everything that was converted, omitted or replaced.
        estimated_tokens: The approximate input tokens of `parts`.
        model: The name of the model that the content was prepared for.
    """

    parts: tuple[str | Media, ...] = field(repr=False)
    notices: list[Notice]
    estimated_tokens: int
    model: str

    def to_anthropic(self) -> list[dict[str, Any]]:
        """Encode the content for Anthropic's Messages API.

        Returns:
            The `content` of a user message.
        """
        return self._encode_blocks("messages")

    def to_openai_chat(self) -> list[dict[str, Any]]:
        """Encode the content for OpenAI's Chat Completions API and compatible servers.

        Returns:
            The `content` of a user message.
        """
        return self._encode_blocks("chat")

    def to_openai_responses(self) -> list[dict[str, Any]]:
        """Encode the content for OpenAI's Responses API.

        Returns:
            The `content` of a user message.
        """
        return self._encode_blocks("responses")

    def to_gemini(self) -> list[dict[str, Any]]:
        """Encode the content for Google's Gemini API.

        Returns:
            The `parts` of a user `Content`.
        """
        return self._encode_blocks("gemini")

    def _encode_blocks(self, api_format: str) -> list[dict[str, Any]]:
        return encode_content_blocks(api_format, self.model, Turn("user", self.parts))


async def prepare_content(
    user_input: UserInput, *, model: str | Provider | Profile, media: MediaPolicy | None = None
) -> PreparedContent:
    """Convert a message's attachments to what `model` accepts, as an `Agent` would.

    It needs no API key or database, sends nothing to the vendor and writes nothing.

    Args:
        user_input: Text, an attachment, or a list of both in reading order.
        model: A name such as "anthropic:claude-sonnet-4-6", a provider or a `Profile`.
        media: Controls how attachments are ingested and converted.

    Returns:
        The content, with a method for each vendor's format.

    Raises:
        InvalidMediaError: If an attachment is unusable.
        MediaLimitError: If the attachments exceed a limit. `attach(pages=...)` selects fewer pages.
        MediaFetchError: If a URL is rejected or cannot be fetched.
        UnsupportedModalityError: If the model accepts no representation of an attachment.
    """
    contents, policy = RunInput(to_contents(user_input)).contents, media or MediaPolicy()
    profile = model if isinstance(model, Profile) else await get_offline_profile(model)
    pipeline = AttachmentPipeline(ModelConstraints(profile, policy), policy)
    parts = await pipeline.create_ingestor().ingest_or_raise(contents, "user")
    return await build_content(pipeline, Message("user", parts, "input"))


async def build_content(
    pipeline: AttachmentPipeline, message: Message, file_tools: FileTools = NO_FILE_TOOLS
) -> PreparedContent:
    """Fit a message, whose attachments `pipeline` has ingested, as the only turn of a request."""
    profile = pipeline.model.profile
    pipeline.state.apply(RunStarted("", profile.key, message))
    builder = RequestBuilder(pipeline, RequestHeader(Request(())), file_tools)
    await builder.update_history()
    [turn] = (await builder.build_request()).turns
    notices = list(pipeline.state.run.notices)
    return PreparedContent(tuple(turn.contents), notices, builder.estimated_tokens, profile.model)


def prepare_content_sync(
    user_input: UserInput, *, model: str | Provider | Profile, media: MediaPolicy | None = None
) -> PreparedContent:
    """Call `prepare_content` from synchronous code, including a notebook.

    Args:
        user_input: As for `prepare_content`.
        model: As for `prepare_content`.
        media: As for `prepare_content`.

    Returns:
        The content, with a method for each vendor's format.

    Raises:
        FoveateError: As for `prepare_content`.
    """
    return run_blocking(prepare_content(user_input, model=model, media=media))
