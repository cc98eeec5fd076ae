import json
import os
import select
import sys

import pytest

from tests.support.fake_server import ErrorReply, StalledReply


def get_bodies(foveate):
    return [json.dumps(request.json) for request in foveate.server.requests]


def test_turns_share_history_across_attachments_and_models(foveate):
    (foveate.directory / "photo.jpg").rename(foveate.directory / "my photo.jpg")
    foveate.set_replies("A heron.", "Grey.", "Hello.")
    lines = [
        "/attach 'my photo.jpg'",
        "What is it?",
        "",
        "/model openai:gpt-4o",
        "Colour?",
        "/attach report.pdf",
        "/detach",
        "/new",
        "/etc/hosts is what?",
        "/exit",
        "Not sent",
    ]
    result = foveate("chat", stdin="\n".join(lines).encode())
    assert result.stdout == "A heron.\nGrey.\nHello.\n"
    requests = foveate.server.requests
    assert [(len(r.images), len(r.pdfs)) for r in requests] == [(1, 0), (1, 0), (0, 0)]
    assert [request.model == "gpt-4o" for request in requests] == [False, True, True]
    assert ["A heron." in body for body in get_bodies(foveate)] == [False, True, False]


def test_continue_restores_the_history_model_and_prompt(foveate):
    foveate("db", "migrate")
    assert "no earlier chat" in foveate.expect_error("chat", "-c")
    foveate("chat", "photo.jpg", "-s", "Be brief.", stdin=b"/model openai:gpt-4o\nFirst\n")
    foveate("ask", "Unrelated")
    foveate("chat", "-c", stdin=b"Second\n")
    request, body = foveate.server.requests[-1], get_bodies(foveate)[-1]
    assert (request.model, len(request.images)) == ("gpt-4o", 1)
    assert ("First" in body, "Be brief." in body, "Unrelated" in body) == (True, True, False)


@pytest.mark.parametrize("line", ["/attach missing.png", "/attach -", "/modle", "/model nobody:x"])
def test_piped_session_stops_at_a_failed_line(foveate, line):
    foveate.expect_error("chat", stdin=f"{line}\nWhat is it?\n".encode())
    assert foveate.server.requests == []


class Terminal:
    def __init__(self, descriptor):
        self.descriptor, self.unread_output = descriptor, b""

    def send_keys(self, keys):
        os.write(self.descriptor, keys.encode())

    def read_until(self, text):
        while text.encode() not in self.unread_output:
            assert select.select([self.descriptor], [], [], 60)[0], self.unread_output
            self.unread_output += os.read(self.descriptor, 65536)
        screen, _, self.unread_output = self.unread_output.partition(text.encode())
        return screen.decode()

    def type_at_prompt(self, keys):
        self.read_until("\x1b[?2004h")  # The prompt enables bracketed paste when it starts.
        self.send_keys(keys)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a controlling terminal")
def test_terminal_session(foveate):
    foveate("chat", stdin=b"Earlier message\n")
    markdown = "**Bold** List<String> [link](https://example.com/a) \x1b]0;title\x07 &#x202e;"
    foveate.set_replies(markdown, StalledReply(), ErrorReply(401, "Invalid key."), "Last")
    controller, device = os.openpty()
    terminal = Terminal(controller)
    foveate.program = ["setsid", "--ctty", *foveate.program]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
    with foveate.start_process("chat", env={"PROMPT_TOOLKIT_NO_CPR": "1"}, **streams) as process:
        try:
            terminal.type_at_prompt("discarded\x03")
            terminal.type_at_prompt("/attach missing.png\r")
            terminal.read_until("error: ")
            terminal.type_at_prompt("/attach pho\t")
            terminal.read_until("to.jpg")
            terminal.send_keys("\r")
            terminal.type_at_prompt("")
            terminal.read_until(">")
            terminal.send_keys("\x1b[A" * 3 + "\x01Edited \r")
            screen = terminal.read_until("tokens in")
            terminal.type_at_prompt("Two\x1b\rlines\r")
            while len(foveate.server.requests) < 3:
                terminal.read_until("Waiting for")
            terminal.send_keys("\x03")
            terminal.read_until("Cancelled.")
            terminal.type_at_prompt("Third\r")
            terminal.read_until("Invalid key.")
            terminal.type_at_prompt("Fourth\r")
            terminal.read_until("tokens in")
            terminal.type_at_prompt("\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(controller)
            os.close(device)
    for expected in ("\x1b[1mBold\x1b[0m", "List<String>", "https://example.com/a"):
        assert expected in screen
    assert ("\x1b]" in screen, "\u202e" in screen) == (False, False)
    body = get_bodies(foveate)[-1]
    assert ("Edited Earlier message" in body, "Two\\nlines" in body) == (True, True)
    assert ("discarded" in body, len(foveate.server.requests[-1].images)) == (False, 1)
