"""Prints the events of a run, and renders its replies as Markdown while they stream."""

from markdown_it import MarkdownIt
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines

from foveate.cli import output
from foveate.cli.run_printer import RunPrinter

# Rich discards HTML, such as the type in `List<String>`, and an entity can encode a direction mark.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_PARSER.disable("entity")


class MarkdownPrinter(RunPrinter):
    """Displays the end of a streaming reply, and replaces it with the whole reply afterwards.

    A terminal cannot redraw lines that have scrolled out of view.
    """

    _live: Live | None = None
    _text = ""

    def _write_text(self, text: str) -> None:
        self._text += text
        if self._live is None:
            self._live = Live(
                console=output.get_console(),
                transient=True,
                refresh_per_second=8,
                redirect_stdout=False,
                get_renderable=self._render_last_lines,
            )
            self._live.start(refresh=True)

    def _end_line(self) -> None:
        if self._live:
            self._live.stop()
            output.get_console().print(self._parse_text())
        self._live, self._text = None, ""

    def _render_last_lines(self) -> SegmentLines:
        console = output.get_console()
        lines = console.render_lines(self._parse_text(), pad=False)
        return SegmentLines(lines[-max(1, console.height - 2) :], new_lines=True)

    def _parse_text(self) -> Markdown:
        # Without terminal hyperlinks, a link's text cannot hide its URL.
        markdown = Markdown("", hyperlinks=False)
        markdown.parsed = _PARSER.parse(self._text)
        return markdown
