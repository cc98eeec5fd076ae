"""Prints the events of a run on the command line."""

import asyncio
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from foveate.cli import output
from foveate.cli.files import save_file
from foveate.core import entries
from foveate.core.events import RunEvent
from foveate.core.sanitize import make_printable

if TYPE_CHECKING:
    from foveate.run.result import RunResult
    from foveate.run.stream import RunStream
    from foveate.store import Blobs


class RunPrinter:
    """Prints the events of a run as they occur.

    `streams_text` is set only for a terminal, because text that was written to a pipe cannot be
    retracted when the reply is retried.
    """

    def __init__(self, streams_text: bool, quiet: bool, shows_spinner: bool) -> None:
        self.streams_text = streams_text
        self._quiet = quiet
        self._shows_spinner = shows_spinner and not quiet
        self._is_mid_line = False
        self._names_by_media_id: dict[str | None, str] = {}
        self._spinner = ExitStack()

    async def consume_stream(self, stream: "RunStream") -> "RunResult":
        """Print every event of `stream`, and return the run's result."""
        self._start_spinner("Preparing")
        try:
            async with stream:
                async for event in stream:
                    self._print_event(event)
        except asyncio.CancelledError:
            self.print_diagnostic("Cancelled.")
            raise
        finally:
            self._spinner.close()
            self._end_line()
        return stream.result

    async def report_generated_files(
        self, blobs: "Blobs", result: "RunResult", tenant: str | None, output_directory: Path | None
    ) -> None:
        """List the files that the model generated, and save them if `output_directory` is set."""
        for ref in result.parts:
            outcome = "Use --out to save generated files."
            if output_directory:
                data = await blobs.read(ref, tenant_id=tenant)
                outcome = f"Saved as {save_file(output_directory, ref.id, ref.media_type, data)}"
            self.print_diagnostic(
                f"The model generated {ref.id} ({output.format_media(ref)}). {outcome}", ""
            )

    def print_diagnostic(self, text: str, style: str = "dim") -> None:
        """End any partial line of the reply, then print `text` to stderr unless `quiet` is set."""
        self._end_line()
        if not self._quiet:
            output.print_diagnostic(text, style)

    def _print_event(self, event: RunEvent) -> None:
        match entry := event.entry:
            case entries.RunStarted():
                self._names_by_media_id = {r.id: r.name for r in entry.input.media if r.name}
            case entries.RequestSummary():
                self._start_spinner(f"Waiting for {entry.model}")
            case entries.NoticeAdded(notice=notice):
                name = self._names_by_media_id.get(notice.media_id)
                text = f"{name}: {notice.message}" if name else str(notice)
                self.print_diagnostic(text, "yellow")
            case entries.ModelReplied(message=message) if message.calls:
                for call in message.calls:
                    self.print_diagnostic(output.format_tool_call(call)[:200])
                self._start_spinner("Running tools")
            case entries.ToolFinished(message=message) if not message.success:
                self.print_diagnostic(f"{message.name} failed: {message.text[:200]}", "yellow")
            case None if event.type == "retry":
                self.print_diagnostic(f"Retrying the request. {event.text}", "yellow")
                self._start_spinner("Retrying")
            case None if event.type == "text_delta" and self.streams_text:
                self._spinner.close()
                self._write_text(make_printable(event.text.replace("\r", "")))

    def _write_text(self, text: str) -> None:
        print(text, end="", flush=True)
        self._is_mid_line = not text.endswith("\n")

    def _start_spinner(self, description: str) -> None:
        self._spinner.close()
        self._end_line()
        if self._shows_spinner:
            self._spinner.enter_context(output.show_progress(description))

    def _end_line(self) -> None:
        if self._is_mid_line:
            print()
        self._is_mid_line = False
