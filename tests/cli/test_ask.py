import functools
import http.server
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading

import pytest

from tests.media import samples
from tests.support import ROOT
from tests.support.fake_server import ErrorReply, ScriptedReply, StalledReply, TruncatedReply

UNTRUSTED_TEXT = "\x1b]0;owned\x07\x1b[2J\x9b31m [bold red]loud[/] [/oops] :smile:"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and file names")

FILE_TOOLS = ["look", "search_file", "query_table"]


def test_stdout_contains_only_the_answer(foveate):
    foveate.set_replies("A heron.")
    result = foveate("ask", "What is it?", "large.png", "report.pdf", "--max-tokens", "50")
    assert result.stdout == "A heron.\n"
    notice, *_, summary = result.stderr.splitlines()
    assert notice.startswith("large.png: ")
    assert re.fullmatch(r"anthropic:\S+, [\d,]+ tokens in, \d+ out, \$[\d.]+, run \w{32}", summary)
    (request,) = foveate.server.requests
    assert (len(request.images), len(request.pdfs), request.tools) == (1, 1, FILE_TOOLS)
    assert request.json["max_tokens"] == 50


def test_json_output_contains_the_result(foveate):
    result = foveate.run_json("ask", "What is it?", "large.png", "-m", "gemini:gemini-3.5-flash")
    assert (result["status"], result["answer"]) == ("success", "ok")
    assert result["usage"]["input_tokens"] == foveate.server.requests[0].input_tokens
    assert result["notices"][0]["media_id"].startswith("img_")


def test_model_precedence_is_option_then_variable_then_api_key(foveate):
    foveate("ask", "Hi", "-m", "openai:gpt-4o", env={"FOVEATE_MODEL": "openai:gpt-4.1"})
    foveate("ask", "Hi", env={"FOVEATE_MODEL": "openai:gpt-4.1"})
    foveate("ask", "Hi", env={"ANTHROPIC_API_KEY": None, "OPENAI_API_KEY": None})
    first, second, third = foveate.server.requests
    assert (first.model, second.model, third.api_format) == ("gpt-4o", "gpt-4.1", "gemini")


def test_piped_output_omits_truncated_replies_and_text_before_tool_calls(foveate):
    call = ScriptedReply("Let me look.", [("look", {"id": "img_000000000000"})])
    foveate.set_replies(TruncatedReply(), call, "Whole.")
    result = foveate("ask", "Hi")
    assert result.stdout == "Whole.\n"
    assert "Retrying the request" in result.stderr
    assert "look failed" in result.stderr
    assert "\x1b" not in result.stderr


def test_failed_reply_leaves_stdout_empty(foveate):
    foveate.set_replies(TruncatedReply(), ErrorReply(400, "No."))
    foveate.expect_error("ask", "Hi", "--quiet")


def test_terminal_displays_streamed_text_and_a_spinner(foveate):
    foveate.set_replies(TruncatedReply(0.8), "Whole.")
    screen = foveate.run_on_terminal("ask", "Hi")
    expected_order = [
        "Waiting for claude",
        "This sentence",
        "Retrying the request",
        "Whole.",
        "tokens in",
    ]
    assert sorted(expected_order, key=screen.index) == expected_order
    assert screen.count("Whole.") == 1


def test_stdin_is_read_as_an_attachment_or_the_question(foveate):
    photo = (foveate.directory / "photo.jpg").read_bytes()
    foveate("ask", "What is it?", stdin=photo)
    foveate("ask", "Compare", "photo.jpg", "-", stdin="naïve notes".encode("utf-16"))
    foveate("ask", stdin=b"Why?\n")
    foveate("ask", "What is it?", "photo.jpg", stdin=b"the next line of a shell loop")
    binary, with_file, question, unread = foveate.server.requests
    assert binary.images[0].size == (120, 80)
    assert "naïve notes" in with_file.text and len(with_file.images) == 1
    assert question.texts == ["Why?"]
    assert "loop" not in unread.text


def test_private_url_requires_allow_private(foveate):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=foveate.directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{site.server_port}/photo.jpg"
        assert "--allow-private" in foveate.expect_error("ask", "What is it?", url)
        foveate("ask", "What is it?", url, "--allow-private")
        (report,) = foveate.run_json("inspect", url, "--allow-private")["files"]
        site.shutdown()
    assert foveate.server.requests[0].images[0].size == (120, 80)
    assert report["original"]["width"] == 120


def test_continue_replays_history_with_the_same_model_and_prompt(foveate):
    foveate.set_replies("Alpha.", "Beta.", "Gamma.", "Delta.", "Omega.")
    first = foveate.run_json("ask", "One", "photo.jpg", "-m", "openai:gpt-4o", "-s", "Be terse.")
    second = foveate.run_json("ask", "-c", "Two")
    foveate("ask", "-c", "Three")
    request = foveate.server.requests[-1]
    assert (request.model, len(request.images), request.repeats_prefix) == ("gpt-4o", 1, True)
    assert re.search("Be terse.*One.*Alpha.*Two.*Beta.*Three", request.text, re.DOTALL)

    foveate("purge", "--run", second["run_id"], "--yes")
    assert "was deleted" in foveate("ask", "-c", "Four").stderr
    assert "Gamma" in (text := foveate.server.requests[-1].text) and "Beta" not in text

    foveate("ask", "--run", first["run_id"][:8], "Branch")
    assert "Alpha" in (text := foveate.server.requests[-1].text) and "Gamma" not in text


def test_look_tool_returns_a_cropped_region(foveate):
    def request_crop(request):
        media_id = re.search(r"img_\w{12}", request.text)[0]
        return (
            None
            if request.step
            else ScriptedReply(calls=[("look", {"id": media_id, "region": [0, 0, 0.1, 0.1]})])
        )

    foveate.server.replies = request_crop
    assert 'look {"id": "img_' in foveate("ask", "Read the corner", "large.png").stderr
    assert foveate.server.requests[-1].images[-1].size == (400, 300)


def test_set_option_overrides_the_profile(foveate):
    foveate("ask", "Sum up", "report.pdf", "--set", "pdf=false", "--set", "tools=false")
    (request,) = foveate.server.requests
    assert (request.pdfs, request.tools) == ([], [])
    assert "Second page" in request.text


def test_unknown_model_receives_look_only_with_tools_override(foveate):
    ask = ("ask", "Sum up", "report.pdf", "-m", "openai:new", "--set", "context_window=4000")
    (foveate.directory / "report.pdf").write_bytes(samples.make_pdf(["word " * 20] * 400))
    assert "--set tools=true" in foveate.expect_error(*ask)
    foveate(*ask, "--set", "tools=true")
    assert [request.tools for request in foveate.server.requests] == [FILE_TOOLS]


def test_image_dropped_by_the_server_is_an_error(foveate):
    foveate.server.limits.drops_images = True
    assert "doctor" in foveate.expect_error(
        "ask", "What is it?", "large.png", "-q", "-m", "openai:new"
    )


@pytest.mark.slow
def test_mcp_tool_image_reaches_the_model(foveate):
    pytest.importorskip("mcp")
    foveate.use_subprocess = True
    foveate.set_replies(ScriptedReply(calls=[("mcp1__make_image", {"side": 64})]), "Noise.")
    server = shlex.join([sys.executable, str(ROOT / "tests/tools/mcp_server.py")])
    result = foveate("ask", "Take one", "--mcp", server)
    assert result.stdout == "Noise.\n"
    assert "\x1b" not in result.stderr
    assert foveate.server.requests[-1].images[0].size == (64, 64)


def test_out_option_saves_generated_files(foveate):
    generated = samples.encode_image(samples.make_quadrants())
    foveate.set_replies(ScriptedReply("Here.", image=generated))
    foveate("ask", "Draw", "-m", "gemini:gemini-3-pro-image", "--out", "generated")
    assert [path.read_bytes() for path in (foveate.directory / "generated").glob("img_*.png")] == [
        generated
    ]


@posix_only
def test_untrusted_text_cannot_inject_escape_sequences_or_lines(foveate):
    name = UNTRUSTED_TEXT.replace("/", "") + "\nerror: forged.png"
    (foveate.directory / "large.png").rename(foveate.directory / name)
    foveate.set_replies(UNTRUSTED_TEXT, UNTRUSTED_TEXT, ErrorReply(400, UNTRUSTED_TEXT))
    ask_screen = foveate.run_on_terminal("ask", "What is it?", name)
    screens = [
        ask_screen,
        foveate.run_on_terminal("show"),
        foveate.run_on_terminal("inspect", name),
        foveate("runs").stdout,
        foveate("ask", "Again", "--json").stdout,
        foveate.expect_error("ask", "Again"),
        foveate.expect_error("ask", "Again", "no" + name.replace("\n", "")),
    ]
    for screen in screens:
        assert not re.search("\x1b]0|\x1b\\[2J|\x9b|\x07|\nerror: forged", screen)
        assert ":smile:" in screen
    assert "[bold red]loud[/] [/oops]" in ask_screen
    assert json.loads(screens[4])["answer"] == UNTRUSTED_TEXT


@posix_only
def test_sigint_cancels_the_run_and_the_conversation_continues(foveate):
    request_received = threading.Event()
    foveate.server.replies = lambda request: (
        request_received.set() or StalledReply(TruncatedReply())
    )
    with foveate.start_process("ask", "Hi") as process:
        assert request_received.wait(60)
        process.send_signal(signal.SIGINT)
        assert process.communicate() == (b"", b"Cancelled.\n")
    assert process.returncode == 130
    assert foveate.run_json("runs")[0]["status"] == "cancelled"
    foveate.set_replies()
    assert foveate("ask", "-c", "Go on").stdout == "ok\n"


@pytest.mark.parametrize("arguments", [("ask", "-q", "Hi"), ("inspect", "photo.jpg"), ("--help",)])
@pytest.mark.slow
def test_closed_pipe_exits_without_an_error_message(foveate, arguments):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with foveate.start_process(*arguments, stdout=write_end) as process:
        os.close(write_end)
        assert process.communicate()[1] == b""
    assert process.returncode == 1


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["Hi", "missing.png"], "missing.png"),
        (["Hi", "photo.jpg", "empty.png"], "empty.png: "),
        (["Hi", "."], "regular file"),
        (["photo.jpg", "What is it?"], "The question comes first"),
        ([], "empty"),
        (["Hi", "-", "-"], "only once"),
        (["Hi", "-m", "gpt-4o"], "vendor:model"),
        (["Hi", "photo.jpg", "-m", "openai:gpt-3.5-turbo"], "gpt-3.5-turbo"),
        (["Hi", "-c"], "no earlier run"),
        (["Hi", "--run", "nope"], " run"),
        (["Hi", "--set", "sight=no"], "vision"),
        (["Hi", "--set", "pdf=7"], "pdf cannot be"),
        (["Hi", "--mcp", "no-such-program"], "MCP"),
        (["Hi", "--database", "mysql://localhost/x"], "sqlite"),
    ],
)
def test_invalid_arguments_print_one_error_and_send_no_request(foveate, arguments, expected_text):
    (foveate.directory / "empty.png").touch()
    (foveate.directory / "runs.db").touch()
    assert expected_text in foveate.expect_error("ask", *arguments)
    assert not foveate.server.requests


def test_unsupported_attachment_error_names_the_model_option(foveate):
    assert "--model" in foveate.expect_error("ask", "Hi", "photo.jpg", "--set", "vision=no")


def test_unknown_option_prints_one_error(foveate):
    assert "--model" in foveate.expect_error("ask", "Hi", "--modle", "x", exit_code=2)


def test_declined_reply_exits_with_an_error(foveate):
    foveate.server.replies = lambda request: ScriptedReply("", stop="refusal")
    assert "declined" in foveate("ask", "Hi", exit_code=1).stderr
    assert "declined" in foveate("show").stdout


def test_pages_and_encoding_options_apply_to_files(foveate):
    (foveate.directory / "price.txt").write_bytes("£3.50".encode("cp1252"))
    foveate("ask", "Hi", "report.pdf", "--pages", "2", "--set", "pdf=false")
    foveate("ask", "Hi", "price.txt", "--encoding", "cp1252")
    pages, price = ("".join(request.texts) for request in foveate.server.requests)
    assert "Second page" in pages and "First page" not in pages and "£3.50" in price
    assert "2,5-7" in foveate.expect_error("inspect", "report.pdf", "--pages", "3-1")


def test_truncated_reply_is_printed_and_exits_with_an_error(foveate):
    foveate.server.replies = lambda request: ScriptedReply("The total is 1,2", stop="max_tokens")
    result = foveate("ask", "-q", "Total?", exit_code=1)
    assert result.stdout == "The total is 1,2\n" and "--max-tokens" in result.stderr
    assert foveate.run_json("ask", "Total?", exit_code=1)["status"] == "incomplete"
    assert "incomplete" in foveate("runs").stdout and "max_tokens" in foveate("show").stdout


def test_piped_output_retains_direction_marks_but_not_escapes(foveate):
    text = "\u202bסך הכל \u2066-12.50 USD\u2069\u202c \u200fالمجموع"
    foveate.server.replies = lambda request: f"{text}\x1b[2J"
    assert foveate("ask", "Total?").stdout == f"{text}\ufffd[2J\n"
    assert text in foveate("show").stdout
    assert "\u202b" not in foveate.run_on_terminal("ask", "Total?")


@pytest.mark.slow
def test_waiting_for_idle_stdin_is_reported(foveate):
    with foveate.start_process("ask", "-q", "Hi", stdin=subprocess.PIPE) as process:
        assert b"Waiting for the end of stdin" in process.stderr.readline()
        process.communicate(b"")
    assert process.returncode == 0 and len(foveate.server.requests) == 1


def test_invalid_output_directory_fails_before_the_request(foveate):
    foveate.expect_error("ask", "Hi", "--out", "photo.jpg")
    assert not foveate.server.requests


def test_schema_prints_only_the_validated_answer(foveate):
    (foveate.directory / "schema.json").write_text('{"type": "array", "items": {"type": "number"}}')
    foveate.set_replies('{"value": ["one"]}', '{"value": [1.5]}', "a", "b", "c")
    assert foveate("ask", "Totals?", "photo.jpg", "--schema", "schema.json").stdout == "[1.5]\n"
    assert "does not fit" in foveate.expect_error("ask", "Totals?", "--schema", "schema.json")
