"""The prompt of `foveate chat`, with editing, history and completion."""

from collections.abc import Iterable, Iterator, Mapping

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings


class LineEditor:
    """Reads messages from the terminal. Pasted text with line breaks remains one message."""

    def __init__(self, commands: Mapping[str, str], history: Iterable[str]) -> None:
        key_bindings = KeyBindings()
        key_bindings.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._session: PromptSession[str] = PromptSession(
            "> ",
            history=InMemoryHistory(list(history)),
            completer=_CommandCompleter(commands),
            complete_while_typing=False,
            key_bindings=key_bindings,
        )

    async def read_line(self) -> str | None:
        """Return the next line, which is empty after Ctrl-C, or None after Ctrl-D."""
        try:
            return await self._session.prompt_async()
        except KeyboardInterrupt:
            return ""
        except EOFError:
            return None


class _CommandCompleter(Completer):
    def __init__(self, commands: Mapping[str, str]) -> None:
        self._commands = commands

    def get_completions(
        self, document: Document, complete_event: CompleteEvent
    ) -> Iterator[Completion]:
        command, separator, argument = document.text_before_cursor.partition(" ")
        if command == "/attach" and separator:
            completer = PathCompleter(expanduser=True)
            yield from completer.get_completions(Document(argument), complete_event)
        elif command and not separator:
            for name, description in self._commands.items():
                if name.startswith(command):
                    yield Completion(name, -len(command), display_meta=description)
