"""A provider that runs a small open model in this process, with no API key and no server."""

import asyncio
import functools
import io
import json
import re
import sys
import threading
from collections.abc import AsyncGenerator, Callable
from typing import Any, Self

from msgspec.structs import replace

from foveate.concurrency.calls import call_function
from foveate.concurrency.forking import ProcessLock
from foveate.core.errors import FoveateError, ProviderError
from foveate.core.messages import ToolCall
from foveate.core.optional_imports import require_extra
from foveate.core.profile import Profile, Sizing
from foveate.core.request import Delta, Media, Outcome, Reply, Request, Turn
from foveate.core.usage import Usage

# This model is a 1 GB download. The 256M model is a third faster, but misreads lists and
# comparisons that this model reads correctly.
DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
# SmolVLM processes an image whole and as 512 px tiles. Each tile takes seconds on a CPU.
_TILE_SIZE = 512
_SIZING = Sizing(long_side=2 * _TILE_SIZE, cell=_TILE_SIZE, per_cell=67, base=67)


def _import_transformers() -> Any:
    with require_extra("local", "A local model"):
        import torch  # noqa: F401  (transformers imports without torch, but cannot load a model.)
        import transformers
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    return transformers


class LocalProvider:
    """A provider that runs a chat model with transformers. The model is loaded on first use.

    Args:
        model: The model's name on Hugging Face, or the path of a model directory.
        max_tokens: The limit on output tokens per reply.
        temperature: The sampling temperature. 0 selects greedy decoding.

    Raises:
        ValueError: `model` is empty, `max_tokens` is less than 1, or `temperature` is negative.
    """

    def __init__(
        self, model: str = DEFAULT_MODEL, *, max_tokens: int = 512, temperature: float = 0
    ) -> None:
        if not model.strip():
            raise ValueError("model must be a Hugging Face model name or a directory, got ''.")
        if max_tokens < 1:
            raise ValueError(f"max_tokens must be at least 1, got {max_tokens}.")
        if temperature < 0:
            raise ValueError(f"temperature must be at least 0, got {temperature}.")
        self._source, self.max_tokens, self.temperature = model, max_tokens, temperature
        # `self.model` is written to the journal, so it must not contain a directory's path.
        is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model)
        self.model = model if is_hub_name else re.split(r"[/\\]", model.rstrip("/\\"))[-1]
        self.known_profile = Profile(
            vendor="local",
            model=self.model,
            vision="yes" if model == DEFAULT_MODEL else "unknown",
            tools=False,
            sizing=_SIZING,
        )
        self._has_profile = False
        self._loaded: tuple[Any, Any] | None = None
        self._lock = ProcessLock()

    def __repr__(self) -> str:
        return f"<LocalProvider {self.model}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Release the model weights. The next request loads them again."""
        self._loaded = None

    async def profile(self) -> Profile:
        """Return the model's capabilities and limits, read from its configuration file.

        Raises:
            MissingExtraError: The `local` extra is not installed.
            ProviderError: The configuration cannot be loaded.
        """
        if not self._has_profile:
            self.known_profile = await call_function(self._call_with_lock, self._build_profile)
            self._has_profile = True
        return self.known_profile

    async def stream(self, request: Request) -> AsyncGenerator[Delta | Reply, None]:
        """Generate a reply on a worker thread. Closing the generator stops the generation.

        Args:
            request: The request to answer.

        Yields:
            Text deltas, then one `Reply`.

        Raises:
            MissingExtraError: The `local` extra is not installed.
            ProviderError: The model cannot be loaded, or generation fails.
        """
        await self.profile()
        # Do not load in the default executor, where a download would block interpreter exit.
        processor, model = self._loaded or await call_function(
            self._call_with_lock, self._load_model
        )
        loop, stop_event = asyncio.get_running_loop(), threading.Event()
        text_queue: asyncio.Queue[str | None] = asyncio.Queue()

        def emit_text(text: str) -> None:
            loop.call_soon_threadsafe(text_queue.put_nowait, text)

        generate = functools.partial(
            self._generate_reply, processor, model, request, emit_text, stop_event
        )
        future = loop.run_in_executor(None, self._call_with_lock, generate)
        future.add_done_callback(lambda _: text_queue.put_nowait(None))
        try:
            while (text := await text_queue.get()) is not None:
                yield Delta("text_delta", text)
            yield await future
        finally:
            stop_event.set()
            future.cancel()

    def _call_with_lock(self, function: Callable[[], Any]) -> Any:
        """Call `function` under the model lock, and convert its errors to `ProviderError`."""
        try:
            with self._lock:
                return function()
        except FoveateError:
            raise
        except OSError:
            problem = "could not be loaded. Check its name, the network and the free disk space."
        except Exception as error:
            detail = str(error).strip().partition("\n")[0].replace(self._source, self.model)
            problem = f"failed with {type(error).__name__}: {detail[:200]}"
        raise ProviderError(f"The local model {self.model} {problem}")

    def _build_profile(self) -> Profile:
        """Read only the configuration, so that an invalid request fails before weights download."""
        config = _import_transformers().AutoConfig.from_pretrained(
            self._source, trust_remote_code=False
        )
        context_window = getattr(config.get_text_config(), "max_position_embeddings", None)
        return replace(
            self.known_profile,
            vision="yes" if hasattr(config, "vision_config") else "no",
            context_window=context_window
            and context_window - min(self.max_tokens, context_window // 2),
        )

    def _load_model(self) -> tuple[Any, Any]:
        if self._loaded:
            return self._loaded
        import torch

        transformers, supports_images = _import_transformers(), self.known_profile.vision == "yes"
        loader = (
            transformers.AutoModelForImageTextToText
            if supports_images
            else transformers.AutoModelForCausalLM
        )
        device = torch.accelerator.current_accelerator(check_available=True)
        processor = transformers.AutoProcessor.from_pretrained(
            self._source, trust_remote_code=False
        )
        # Most CPUs emulate 16-bit floats, which is several times slower than float32.
        model = loader.from_pretrained(
            self._source, dtype="auto" if device else "float32", trust_remote_code=False
        )
        loaded = self._loaded = processor, model.to(device or "cpu")
        return loaded

    def _generate_reply(
        self,
        processor: Any,
        model: Any,
        request: Request,
        emit_text: Callable[[str], None],
        stop_event: threading.Event,
    ) -> Reply | None:
        if stop_event.is_set():
            return None
        tokenizer = getattr(processor, "tokenizer", processor)
        inputs = _build_inputs(request, processor, tokenizer).to(model.device)
        fragments: list[str] = []

        def handle_text(text: str, stream_end: bool = False) -> None:
            if (text := text if fragments else text.lstrip()) and not stop_event.is_set():
                fragments.append(text)
                emit_text(text)

        streamer = _import_transformers().TextStreamer(
            tokenizer, True, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        streamer.on_finalized_text = handle_text
        limit = min(self.max_tokens, request.max_tokens or self.max_tokens)
        sampling = {"temperature": self.temperature} if self.temperature else {}
        tokens = model.generate(
            **inputs,
            **sampling,
            do_sample=bool(sampling),
            max_new_tokens=limit,
            streamer=streamer,
            stopping_criteria=[lambda *_, **__: stop_event.is_set()],
        )[0]
        input_token_count = inputs["input_ids"].shape[1]
        is_truncated = (
            len(tokens) - input_token_count == limit
            and int(tokens[-1]) not in tokenizer.all_special_ids
        )
        usage = Usage(input_tokens=input_token_count, output_tokens=len(tokens) - input_token_count)
        return Reply(
            ("".join(fragments),) if fragments else (),
            "max_tokens" if is_truncated else "end_turn",
            usage,
        )


def _build_inputs(request: Request, processor: Any, tokenizer: Any) -> Any:
    from PIL import Image

    system = request.system
    if request.output_schema:
        system += f"\nAnswer only with JSON of this schema: {json.dumps(request.output_schema)}"
    turns = [("system", [system.strip()])] if system.strip() else []
    turns += [
        ("assistant" if turn.role == "assistant" else "user", _flatten_turn(turn))
        for turn in request.turns
    ]
    # Split control tokens in the text with a space. An intact token would end the turn or be read
    # as an image.
    control_token_pattern = re.compile(
        "|".join(map(re.escape, filter(str.strip, tokenizer.get_added_vocab())))
    )

    def encode_part(part: str | Media) -> dict[str, str]:
        if isinstance(part, Media):
            return {"type": "image"}
        text = control_token_pattern.sub(
            lambda match: match[0] and f"{match[0][0]} {match[0][1:]}", part
        )
        return {"type": "text", "text": text}

    messages: list[dict[str, Any]] = []
    for role, parts in turns:
        blocks = [encode_part(part) for part in parts]
        for block in blocks[:-1]:
            if "text" in block:  # Chat templates insert no separator between blocks.
                block["text"] += "\n"
        text = "".join(block.get("text", "") for block in blocks)
        messages.append({"role": role, "content": text if processor is tokenizer else blocks})
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    options: dict[str, Any] = {}
    if all_media := [media for turn in request.turns for media in turn.media]:
        images = [
            Image.open(io.BytesIO(media.data), formats=("PNG", "JPEG")) for media in all_media
        ]
        options["images"] = [[image.convert("RGB") for image in images]]
        if hasattr(processor.image_processor, "max_image_size"):
            # By default SmolVLM upscales every image to 16 tiles.
            longest_side = max(max(image.size) for image in images)
            options["size"] = {"longest_edge": -(-longest_side // _TILE_SIZE) * _TILE_SIZE}
    return processor(text=[prompt], add_special_tokens=False, return_tensors="pt", **options)


def _flatten_turn(turn: Turn) -> list[Any]:
    """Return the turn's text and media, with another model's tool calls and results as text."""
    parts: list[str | Media] = []
    for part in turn.parts:
        if isinstance(part, Outcome):
            parts += [f"[{'Result' if part.success else 'Failure'} of {part.name}]", *part.parts]
        elif isinstance(part, ToolCall):
            parts.append(f"[Called {part.name} with {json.dumps(part.params)}]")
        elif isinstance(part, str | Media):
            parts.append(part)
    if turn.role == "user" and isinstance(parts[-1], Media):
        # Move the leading text to the end, because small models often ignore a question that
        # precedes the first image's label.
        start = max(0, [isinstance(part, Media) for part in parts].index(True) - 1)
        return parts[start:] + parts[:start]
    return parts
