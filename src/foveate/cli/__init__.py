"""The `foveate` command. Results are written to stdout, and all other output to stderr."""

import atexit
import gc
import io
import os
import pkgutil
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from foveate.cli.errors import format_error
from foveate.cli.output import print_diagnostic
from foveate.core.errors import FoveateError

# Each command's module and attribute. Only the module of the invoked command is imported.
_COMMANDS = {
    "ask": "ask:ask",
    "chat": "chat:run_chat",
    "batch": "batch:run_batch",
    "inspect": "inspect:inspect",
    "doctor": "doctor:doctor",
    "runs": "runs:list_runs",
    "show": "runs:show_run",
    "ui": "ui:ui",
    "serve": "serve:serve",
    "mcp": "mcp:serve_mcp",
    "worker": "worker:run_worker",
    "gc": "maintenance:collect_garbage",
    "purge": "maintenance:purge",
    "db": "maintenance:database_app",
}


def create_app(command_names: Iterable[str] = _COMMANDS) -> typer.Typer:
    """Import the commands in `command_names`, and return the application that contains them."""
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,  # Plain help is shorter than Rich's, and loads faster.
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_declare_global_options)
    for name in command_names:
        command = pkgutil.resolve_name(f"foveate.cli.{_COMMANDS[name]}")
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"foveate {version('foveate')}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Ask a model about images, documents, audio and video, and inspect what it received."""


def main() -> None:
    """Run the command in `sys.argv`, and report an expected error as one line on stderr.

    Raises:
        SystemExit: Always, with the command's exit code.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Line buffering raises BrokenPipeError inside the command, where Typer exits silently.
        sys.stdout.reconfigure(errors="replace", line_buffering=True)
        # On Windows a pipe has a legacy code page, which would turn most scripts into "?".
        if not sys.stdout.isatty() and "PYTHONIOENCODING" not in os.environ:
            sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    # Imports create many objects and no garbage, so collecting them now or at exit is wasted time.
    gc.disable()
    app = create_app([name for name in sys.argv[1:2] if name in _COMMANDS] or _COMMANDS)
    command = typer.main.get_command(app)
    gc.freeze()
    gc.enable()
    atexit.register(gc.freeze)
    try:
        arguments = None if sys.argv[1:] else ["--help"]
        sys.exit(command.main(arguments, "foveate", standalone_mode=False))
    except typer.Abort:
        sys.exit(1)
    except typer.TyperException as error:
        message, exit_code = error.format_message(), error.exit_code
    except (FoveateError, ValueError, OSError) as error:
        message, exit_code = format_error(error), 1
    print_diagnostic(f"error: {message}", "red")
    sys.exit(exit_code)
