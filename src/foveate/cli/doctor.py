"""`foveate doctor`, which detects the attachments that reach a model from input token counts.

Each probe compares two requests that differ by one attachment. The reply text is ignored, because
a model that received no image still describes one.
"""

import asyncio
import io
import json
import math
import shlex
import wave
from typing import Any, Literal

import pybase64
import typer
from msgspec import Struct

from foveate.cli import model_options, options, output
from foveate.core.errors import ProviderError
from foveate.core.messages import ToolCall
from foveate.core.profile import Profile
from foveate.core.request import Media, Outcome, Request, ToolSpec, Turn, request_reply
from foveate.llm import resolve_provider

# Every model counts more tokens than this for a probe's attachment, and the text that a server
# substitutes for a dropped attachment has fewer.
_MIN_ATTACHMENT_TOKENS = 32
_QUESTION = "Answer with one word."


class ProbeResult(Struct):
    """The outcome of one probe. The field names and `result` values are part of `--json`.

    Attributes:
        name: The kind of attachment that was tested.
        result: What the server did with the attachment.
        tokens: The number of input tokens that the attachment added, if it is known.
        detail: The reason that `tokens` is unknown.
    """

    name: str
    result: Literal["arrived", "dropped", "refused", "not sent", "unknown"]
    tokens: int | None = None
    detail: str = ""

    @property
    def failed(self) -> bool:
        """Whether the server dropped or rejected the attachment."""
        return self.result in ("dropped", "refused")


def doctor(model: model_options.ModelOption = None, as_json: options.JsonOption = False) -> None:
    """Test whether images, PDFs and audio reach a model.

    The command sends up to six small requests.
    """
    provider = resolve_provider(model_options.resolve_model_name(model))
    profile, probes = asyncio.run(_run_probes(provider))
    user_image, tool_image, pdf, audio = probes
    overrides: dict[str, Any] = {}
    healthy = all(probe.result != "unknown" for probe in probes)
    for probe, field, assumed_supported, supported_value, unsupported_value in (
        (user_image, "vision", profile.vision != "no", "yes", "no"),
        (pdf, "pdf", profile.pdf, True, False),
        (audio, "audio_types", bool(profile.audio_types), ["audio/wav"], []),
    ):
        if assumed_supported and probe.failed:
            overrides[field], healthy = unsupported_value, False
        elif not assumed_supported and probe.result == "arrived":
            overrides[field] = supported_value
    advice = _format_overrides(profile.model, overrides) if overrides else []
    if user_image.result == "arrived" and tool_image.failed:
        healthy = False
        advice.append(
            "Images in tool results do not reach the model. Try this server's Chat Completions "
            f"API (openai:{profile.model}) or, if it does not support tools, "
            "foveate ask --set tools=false."
        )
    if as_json:
        findings = {"probes": probes, "capability_overrides": overrides, "advice": advice}
        output.print_json({"model": profile.key, "healthy": healthy, **findings})
    else:
        output.print_text(profile.key, "bold")
        for probe in probes:
            detail = output.format_single_line(probe.detail or f"{probe.tokens:+,} input tokens")
            style = "green" if probe.result == "arrived" else "yellow"
            output.print_text(f"  {probe.name:<12}{probe.result:<10}{detail}", style)
        summary = "No override is needed." if healthy else "The results are inconclusive."
        output.print_text("\n" + "\n".join(advice or [summary]))
    raise typer.Exit(0 if healthy else 1)


def _format_overrides(model: str, overrides: dict[str, Any]) -> list[str]:
    assignments = (
        f"{field}={value if isinstance(value, str) else json.dumps(value)}"
        for field, value in overrides.items()
    )
    flags = " ".join(f"--set {shlex.quote(assignment)}" for assignment in assignments)
    return [
        f"In Python: MediaPolicy(capability_overrides={ {model: overrides} })",
        f"For foveate ask: {flags}",
    ]


async def _run_probes(provider: Any) -> tuple[Profile, list[ProbeResult]]:
    async with provider:
        profile: Profile = await provider.profile()
        # A server is probed with everything that its API format supports, whatever the profile.
        is_remote = profile.vendor != "local"
        can_send_audio = is_remote and "audio/wav".startswith(provider.media_type_prefixes)
        image, second_image = _make_image("teal"), _make_image("orange")
        cases = [
            ("user image", is_remote or profile.vision != "no", None, _build_user_request(image)),
            # The baseline has one image, because some API formats add text around tool images.
            (
                "tool image",
                is_remote,
                _build_tool_request(image),
                _build_tool_request(image, second_image),
            ),
            ("PDF", is_remote, None, _build_user_request(_make_pdf())),
            ("audio", can_send_audio, None, _build_user_request(_make_audio())),
        ]
        probes = []
        with output.show_progress(f"Probing {profile.model}", len(cases)) as advance_progress:
            text_tokens = await _count_input_tokens(provider, _build_user_request())
            for name, can_send, baseline, request in cases:
                if can_send:
                    probes.append(await _run_probe(provider, name, request, baseline, text_tokens))
                else:
                    detail = "The API format does not support this attachment."
                    probes.append(ProbeResult(name, "not sent", detail=detail))
                advance_progress()
    return profile, probes


async def _run_probe(
    provider: Any, name: str, request: Request, baseline: Request | None, text_tokens: int | None
) -> ProbeResult:
    """Compare the input tokens of `request` with those of `baseline`, else with `text_tokens`."""
    try:
        baseline_tokens = await _count_input_tokens(provider, baseline) if baseline else text_tokens
        request_tokens = await _count_input_tokens(provider, request)
    except ProviderError as error:
        kind = error.refusal and error.refusal.kind
        rejected = kind != "image_count" and (kind or error.status_code in (400, 422))
        return ProbeResult(name, "refused" if rejected else "unknown", detail=str(error))
    if not baseline_tokens or not request_tokens:
        detail = "The server accepted the request, but reported no usage."
        return ProbeResult(name, "unknown", detail=detail)
    added_tokens = request_tokens - baseline_tokens
    arrived = added_tokens >= _MIN_ATTACHMENT_TOKENS
    return ProbeResult(name, "arrived" if arrived else "dropped", added_tokens)


async def _count_input_tokens(provider: Any, request: Request) -> int | None:
    usage = (await request_reply(provider, request)).usage
    return (usage.total_input_tokens or None) if usage else None


def _build_user_request(*attachments: Media) -> Request:
    return Request([Turn("user", (*attachments, _QUESTION))], max_tokens=16)


def _build_tool_request(*attachments: Media) -> Request:
    camera = ToolSpec("camera", "Capture images.", {"type": "object", "properties": {}})
    turns = [
        Turn("user", (_QUESTION,)),
        Turn("assistant", (ToolCall(camera.name, {}, "call_1"),)),
        Turn("tool", (Outcome("call_1", camera.name, True, ("Taken.", *attachments)),)),
    ]
    return Request(turns, tools=(camera,), max_tokens=16)


def _make_image(colour: str) -> Media:
    from PIL import Image

    Image.new("RGB", (512, 512), colour).save(buffer := io.BytesIO(), "PNG")
    encoded = pybase64.b64encode(buffer.getvalue())
    return Media("image", "image/png", encoded, "probe", width=512, height=512)


def _make_pdf() -> Media:
    """Return a PDF with a text layer, because some servers pass only that to the model."""
    lines = b"".join(
        b"(Line %d of a page that tests whether PDFs arrive.)' " % number for number in range(20)
    )
    content = b"BT /F 12 Tf 16 TL 72 720 Td " + lines + b"ET"
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Count 1/Kids[3 0 R]>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents 4 0 R/Resources"
        b"<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>",
        b"<</Length %d>>\nstream\n%s\nendstream" % (len(content), content),
    ]
    body, xref = b"%PDF-1.4\n", b"xref\n0 5\n0000000000 65535 f \n"
    for number, pdf_object in enumerate(objects, 1):
        xref += b"%010d 00000 n \n" % len(body)
        body += b"%d 0 obj\n%s\nendobj\n" % (number, pdf_object)
    body += xref + b"trailer\n<</Size 5/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF\n" % len(body)
    return Media("pdf", "application/pdf", pybase64.b64encode(body), "probe", name="probe.pdf")


def _make_audio() -> Media:
    """Return an eight-second tone, because some models count only six tokens per second."""
    samples = (round(8000 * math.sin(math.tau * index / 40)) for index in range(40))
    period = b"".join(sample.to_bytes(2, "little", signed=True) for sample in samples)
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(period * 3200)
    return Media("audio", "audio/wav", pybase64.b64encode(buffer.getvalue()), "probe")
