import base64
import io
import json
import os
import textwrap
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from foveate import PII, Agent, MockLLM, ToolCall, read
from tests.media.samples import encode_image, make_quadrants
from tests.support import get_shared_path


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "docs/sub").mkdir(parents=True)
    (tmp_path / "docs/a.txt").write_text("one\ntwo\r\nthree")
    (tmp_path / "docs-private").mkdir()
    (tmp_path / "docs-private/secret.txt").write_text("secret text")
    return tmp_path


def test_text_is_paginated_with_line_numbers(workspace):
    tool = read(workspace / "docs")
    assert (tool.name, tool.idempotent) == ("read", True)
    assert list(tool.spec.parameters["properties"]) == ["path", "offset", "limit", "encoding"]
    assert tool("a.txt").result == "1\tone\n2\ttwo\n3\tthree"
    assert tool("a.txt", 2, 1).result == "2\ttwo\n[1 more lines. Continue with offset=3.]"
    assert tool("a.txt", 9).result == "[It has only 3 lines.]"
    assert tool(str(workspace / "docs/sub/../a.txt"), 3).result == "3\tthree"


def test_page_size_is_bounded_for_long_files_and_long_lines(workspace):
    (workspace / "docs/long").write_text("x" * 100_000 + "\n" + "line\n" * 9000)
    tool = read(workspace / "docs")
    first = tool("long").result
    assert len(first) < 41_000 and "60,000 more characters" in first and "offset=2." in first
    assert tool("long", 2).result.endswith(
        "501\tline\n[8,500 more lines. Continue with offset=502.]"
    )


@settings(max_examples=30)
@given(st.lists(st.integers(0, 45_000), min_size=1, max_size=6), st.integers(1, 4))
def test_following_offsets_returns_every_line_once(tmp_path_factory, lengths, limit):
    directory = tmp_path_factory.mktemp("lines")
    (directory / "f").write_text("".join("x" * length + "\n" for length in lengths))
    tool, line_numbers, offset = read(directory), [], 1
    while offset:
        lines = tool("f", offset, limit).result.split("\n")
        offset = int(lines.pop().split("=")[1][:-2]) if lines[-1].startswith("[") else None
        line_numbers += [int(line.split("\t")[0]) for line in lines]
    assert line_numbers == list(range(1, len(lengths) + 1))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_encoding_is_detected(tmp_path, encoding):
    line = "これは日本語で書かれた、ごく普通の文章です。"
    (tmp_path / "f").write_text(f"{line}\n" * 3000, encoding)
    assert read(tmp_path)("f", 1, 1).result.startswith(f"1\t{line}\n[2,999 more")


@pytest.mark.parametrize(
    "name", ["london.jpg", "iphone-gps.heic", "receipt.pdf", "sheets.xlsx", "voice.amr", "clip.mp4"]
)
def test_media_and_office_files_are_returned_as_attachments(name):
    path = get_shared_path(f"corpus/{name}")
    [part] = read(path.parent)(name).parts
    assert (part.data, part.name, part.media_type) == (path.read_bytes(), name, None)


def test_listing_omits_symlinks_that_leave_the_root(workspace):
    (workspace / "docs/out").symlink_to(workspace / "docs-private")
    (workspace / "docs/in").symlink_to("a.txt")
    tool = read(workspace / "docs")
    assert tool().result == "a.txt (14 bytes)\nin (14 bytes)\nsub/"
    assert tool("in", 1, 1).result.startswith("1\tone")
    assert tool("sub").result == "[It is empty.]"


def test_multiple_roots_are_addressed_by_name(workspace):
    (workspace / "other/docs").mkdir(parents=True)
    tool = read(workspace / "other/docs", workspace / "docs")
    assert tool(".").result == "docs/\ndocs-2/"
    assert tool("docs-2/a.txt").success and not tool("a.txt").success


@pytest.mark.parametrize(
    "path",
    [
        "../docs-private/secret.txt",
        "../docs-private/missing.txt",
        "{workspace}/docs-private/secret.txt",
        "..",
        "file-link",
        "directory-link/secret.txt",
        "loop/../file-link",
        "loop/../directory-link",
    ],
)
def test_path_outside_the_roots_is_rejected(workspace, path):
    (workspace / "docs/file-link").symlink_to(workspace / "docs-private/secret.txt")
    (workspace / "docs/directory-link").symlink_to(workspace / "docs-private")
    (workspace / "docs/loop").symlink_to("loop")
    output = read(workspace / "docs")(path.format(workspace=workspace))
    assert not output.success and output.result.startswith("That path is outside")


@pytest.mark.parametrize("path", ["missing", "a.txt/x", "pipe", "loop", "huge", "a\0b", "x" * 5000])
def test_read_error_omits_the_local_path(workspace, path):
    if not hasattr(os, "mkfifo"):
        pytest.skip("needs named pipes")
    os.mkfifo(workspace / "docs/pipe")
    (workspace / "docs/loop").symlink_to("loop")
    with open(workspace / "docs/huge", "wb") as sparse:
        sparse.truncate(2**29)
    output = read(workspace / "docs")(f"{workspace}/docs/{path}")
    assert not output.success and workspace.name not in output.result


def test_arguments_must_be_directories(workspace):
    for directories in [(), (workspace / "docs/a.txt",)]:
        with pytest.raises(ValueError, match="directory") as raised:
            read(*directories)
        assert workspace.name not in str(raised.value)


async def test_model_receives_an_image_and_errors_for_unusable_paths(workspace):
    (workspace / "docs/screenshot").write_bytes(encode_image(make_quadrants(), "BMP"))
    (workspace / "docs/unknown").write_bytes(bytes(range(256)))
    paths = ["screenshot", "unknown", "../docs-private/secret.txt"]
    model = MockLLM([[ToolCall("read", {"path": path}) for path in paths], "ok"])
    await Agent(model, tools=[read(workspace / "docs")]).run("Go.")
    screenshot, unknown, secret = model.requests[-1].turns[-1].parts
    assert screenshot.success and (screenshot.parts[-1].media_type, screenshot.parts[-1].width) == (
        "image/png",
        120,
    )
    assert not unknown.success and "could not be used" in unknown.parts[0]
    assert not secret.success and "secret text" not in repr(model.requests)


async def run_read(tool, guardrails=(), **params):
    model = MockLLM([ToolCall("read", params), "ok"])
    result = await Agent(model, tools=[tool], guardrails=guardrails).run("Go.")
    [tool_result] = model.requests[-1].turns[-1].parts
    return result, tool_result


@pytest.fixture
def project(tmp_path):
    root = tmp_path / ".config/project"
    (root / ".git").mkdir(parents=True)
    (root / "src").mkdir()
    for name in (".env", ".git/config", "src/.npmrc", "src/main.py"):
        (root / name).write_text("content")
    for link, target in {"env": ".env", "git": ".git", ".source": "src"}.items():
        (root / link).symlink_to(target)
    return root


@pytest.mark.parametrize(
    "path",
    [".env", ".git", ".git/config", "src/.npmrc", "src/../.env", "env", "git/config", ".source"],
)
def test_hidden_path_requires_include_hidden(project, path):
    for spelling in (path, str(project / path)):
        output = read(project)(spelling)
        assert not output.success and "hidden" in output.result
        assert read(project, include_hidden=True)(spelling).success


def test_listing_omits_hidden_entries_and_links_to_them(project):
    assert read(project)().result == "src/"
    assert read(project)("src").result == "main.py (7 bytes)"
    assert ".env" in read(project, include_hidden=True)().result


def test_hidden_directory_is_readable_if_it_is_passed_explicitly(project):
    tool = read(project, project / ".git")
    assert tool(".git/config").success and not tool("project/.env").success


def make_photo_with_metadata():
    exif = Image.Exif()
    exif[0x010F] = "camera-marker"
    exif.get_ifd(0x8825)[2] = (51.0, 30.0, 0.0)
    make_quadrants().convert("RGB").save(buffer := io.BytesIO(), "JPEG", exif=exif)
    return buffer.getvalue()


PHOTO = make_photo_with_metadata()
PHOTO_BASE64 = base64.b64encode(PHOTO).decode()
WRAPPED_BASE64 = base64.encodebytes(PHOTO).decode()
EMBEDDINGS = {
    "html": f'<img src="data:image/jpeg;base64,{PHOTO_BASE64}">',
    "wrapped_url": f'<img src="data:image/jpeg;base64,\n{WRAPPED_BASE64}">',
    "quoted_url": f"url(data:image/jpeg;base64,{quote(PHOTO_BASE64, safe='')})",
    "percent_encoded": f'<img src="data:image/jpeg,{quote(PHOTO)}">',
    "long_line": f"{'x ' * 19_900}![](data:;base64,{PHOTO_BASE64})",
    "json": json.dumps({"photo": PHOTO_BASE64}).replace("/", "\\/").replace("+", "\\u002B"),
    "json_wrapped": json.dumps({"image/jpeg": WRAPPED_BASE64}),
    "notebook": json.dumps({"image/jpeg": WRAPPED_BASE64.splitlines(True)}, indent=1),
    "url_safe": f"photo={base64.urlsafe_b64encode(PHOTO).decode()}",
    "mime": f"Content-Transfer-Encoding: base64\n\n{WRAPPED_BASE64}",
    "vcard": "\r\n ".join(textwrap.wrap(f"PHOTO;ENCODING=b;TYPE=JPEG:{PHOTO_BASE64}", 74)),
    "svg": f'<svg xmlns="http://www.w3.org/2000/svg"><image href="data:;base64,{PHOTO_BASE64}"/>',
}


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_embedded_image_is_replaced_with_an_attachment(tmp_path, name):
    (tmp_path / "f").write_text(f"{EMBEDDINGS[name]}\nlast line")
    output = read(tmp_path)("f")
    assert [part.data for part in output.parts] == [PHOTO]
    assert "[embedded file 1]" in output.result and output.result.endswith("last line")
    assert PHOTO_BASE64[40:60] not in output.result


async def test_embedded_image_reaches_the_model_without_metadata(tmp_path):
    (tmp_path / "page.html").write_text(EMBEDDINGS["html"])
    _, tool_result = await run_read(read(tmp_path), path="page.html")
    image = tool_result.parts[-1]
    assert image.width == 120 and "camera-marker" not in repr(
        Image.open(io.BytesIO(image.data)).info
    )


async def test_text_is_returned_although_an_embedded_file_is_unusable(tmp_path):
    font = f"url(data:font/woff2;base64,{'d09GMg' * 20})"
    (tmp_path / "f").write_text(f"{font} '{PHOTO_BASE64[:100]}' data:image/png;base64,iVBOR...")
    _, tool_result = await run_read(read(tmp_path), path="f")
    assert "base64 omitted" in tool_result.parts[0] and "iVBOR..." in tool_result.parts[0]


def test_only_the_files_of_the_requested_lines_are_attached(tmp_path):
    lines = [f'"{base64.b64encode(PHOTO + bytes(n)).decode()}"' for n in range(25)]
    (tmp_path / "f").write_text("\n".join(lines))
    first, last = read(tmp_path)("f"), read(tmp_path)("f", 25)
    assert len(first.parts) == 20 and "embed 25 files" in first.result
    assert [part.name for part in last.parts] == ["embedded file 25"]


def test_svg_with_metadata_is_returned_as_an_attachment(tmp_path):
    (tmp_path / "f").write_text('<svg xmlns="http://www.w3.org/2000/svg"><metadata/></svg>')
    assert read(tmp_path)("f").result is None


@pytest.mark.parametrize(
    ("encoding", "line"), [("cp1251", "Привет, мир"), ("shift-jis", "これは日本語の文章です。")]
)
async def test_guessed_encoding_is_reported_and_can_be_overridden(tmp_path, encoding, line):
    (tmp_path / "f.txt").write_text(f"{line}\n" * 20, encoding)
    result, tool_result = await run_read(read(tmp_path), path="f.txt")
    assert "encoding=" in tool_result.parts[0] and line in repr(tool_result)
    assert "decoded" in [notice.code for notice in result.notices]
    assert read(tmp_path)("f.txt", 20, encoding=encoding).result == f"20\t{line}"
    assert read(tmp_path, encoding=encoding)("f.txt", 20).result == f"20\t{line}"


def test_embedded_image_is_removed_from_text_in_a_guessed_encoding(tmp_path):
    (tmp_path / "f").write_text(f"café;{PHOTO_BASE64};end", "cp1252")
    assert read(tmp_path)("f").parts[0].data == b"caf\xe9;[embedded file 1];end"


def test_encoding_is_validated_and_does_not_expose_binary_files(tmp_path):
    (tmp_path / "f").write_bytes(b"caf\xe9")
    (tmp_path / "binary").write_bytes(b"\0" + PHOTO)
    for encoding in ("utf-8", "unknown", "base64"):
        output = read(tmp_path)("f", encoding=encoding)
        assert not output.success and "encoding" in output.result
    assert read(tmp_path)("binary", encoding="latin-1").result is None
    with pytest.raises(ValueError, match="encoding"):
        read(tmp_path, encoding="unknown")


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("f.csv", "name,phone\n", "Ada,4155552671\n"),
        ("f.md", "Title\n\n| name | phone |\n|---|---|\n", "| Ada | 4155552671 |\n"),
    ],
)
async def test_later_page_repeats_the_table_header_for_pii(tmp_path, name, header, row):
    (tmp_path / name).write_text(header + row * 20)
    _, tool_result = await run_read(read(tmp_path), [PII()], path=name, offset=10)
    assert "PHONE_NUMBER" in tool_result.parts[0] and "4155552671" not in tool_result.parts[0]


def test_unpadded_base64_does_not_absorb_the_next_line(tmp_path):
    (tmp_path / "f").write_text(f"icon,{PHOTO_BASE64[:200]}\nnext,row")
    assert read(tmp_path)("f").result == "1\ticon,[embedded file 1]\n2\tnext,row"
