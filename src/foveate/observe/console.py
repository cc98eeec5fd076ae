"""A notifier that prints one line for each significant event of a run."""

from typing import TYPE_CHECKING

import msgspec

from foveate.core import entries
from foveate.core.events import RunEvent
from foveate.core.messages import Message
from foveate.core.sanitize import make_printable

if TYPE_CHECKING:
    from rich.console import Console


class ConsoleNotifier:
    """A notifier that prints run events. Each line starts with the last 8 characters of the run id.

    Args:
        console: The Rich console to print to. Defaults to a console on stderr.
    """

    def __init__(self, console: "Console | None" = None) -> None:
        from rich.console import Console

        self._console = console or Console(stderr=True)

    def __call__(self, event: RunEvent) -> None:
        """Print the lines for `event`, if it has any."""
        from rich.text import Text

        for label, style, detail in _format_event(event):
            run_id = (_truncate_to_line(event.run_id[-8:]), "dim")
            line = Text.assemble(
                run_id, " ", (f"{label:<7}", style), " ", _truncate_to_line(detail)
            )
            self._console.print(line, soft_wrap=True)


def _format_event(event: RunEvent) -> list[tuple[str, str, str]]:
    """Return the label, Rich style and text of each line to print for `event`."""
    match entry := event.entry:
        case entries.RunStarted():
            return [
                ("run", "bold", f"{entry.agent} on {entry.model}: {_format_message(entry.input)}")
            ]
        case entries.RunResumed():
            return [("run", "bold", "resumed")]
        case entries.RequestSummary():
            size = f"about {entry.estimated_tokens:,} tokens, attachments: {entry.attachments}"
            return [("request", "dim", f"{entry.model}, {size}")]
        case entries.ModelReplied(message=message):
            reply_lines = [("reply", "cyan", text)] if (text := _format_message(message)) else []
            calls = (f"{c.name} {msgspec.json.encode(c.params).decode()}" for c in message.calls)
            return reply_lines + [("call", "magenta", call) for call in calls]
        case entries.ToolFinished(message=message):
            label, style = ("result", "green") if message.success else ("failed", "red")
            return [(label, style, f"{message.name}: {_format_message(message)}")]
        case entries.NoticeAdded():
            return [("notice", "yellow", str(entry.notice))]
        case entries.ContentRejected():
            return [("refused", "yellow", f"{entry.content_id[:12]} by {entry.profile}")]
        case entries.ProfileOverridden():
            return [
                ("learned", "yellow", f"{entry.profile}: {entry.profile_field} is {entry.value}")
            ]
        case entries.ScanResult() if entry.action != "pass":
            return [(entry.action, "yellow", f"{entry.guardrail}: {', '.join(entry.entities)}")]
        case entries.RunPaused():
            names = ", ".join(pending.call.name for pending in entry.pending)
            return [("paused", "bold yellow", f"{entry.status}: {names}")]
        case entries.RunEnded():
            style = "bold green" if entry.status == "success" else "bold red"
            return [("ended", style, ": ".join(filter(None, (entry.status, entry.error))))]
        case None if event.type == "retry":
            return [("retry", "yellow", event.text)]
        case None if event.type == "run_interrupted":
            return [("stopped", "bold yellow", "interrupted, and can be resumed")]
    return []


def _format_message(message: Message) -> str:
    return " ".join([*(f"[{ref.id}]" for ref in message.media), message.text[:1000]]).strip()


def _truncate_to_line(text: str) -> str:
    """Shorten `text` to one printable line, so that untrusted text cannot forge another line."""
    line = " ".join(make_printable(text[:1000]).split())
    return line if len(line) <= 200 else f"{line[:197]}..."
