"""The manual's examples run, its links resolve, and the example programs work."""

import ast
import inspect
import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import foveate
from foveate.media import inspect_attachment
from tests.attachments.large_samples import CLAUSE, make_contract, make_ledger
from tests.support import ROOT, find_program, services
from tests.support.fake_server import ScriptedReply

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.S | re.M)
REQUIRED_FIXTURE = re.compile(r"<!-- needs: (\w+) -->")
SLOW_EXAMPLE = re.compile(r"<!-- needs: |MCPServer\(|import .*a2a|from a2a")


def get_page_name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change to a temporary directory that contains the files that the examples use."""
    shutil.copy(ROOT / "examples/receipt.png", tmp_path)
    with Image.open(tmp_path / "receipt.png") as receipt:
        receipt.convert("RGB").save(tmp_path / "photo.jpg")
        receipt.convert("RGB").save(tmp_path / "report.pdf")
    shutil.copy(ROOT / "examples/note.wav", tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


# A page requests one of these fixtures with a comment such as <!-- needs: bucket -->.
@pytest.fixture
def bucket(monkeypatch):
    for name, value in services.get_shared_server(services.s3).options.items():
        if isinstance(value, str):
            monkeypatch.setenv(f"AWS_{name.upper()}", value)
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")


@pytest.fixture
def browser():
    find_program("chromium")


@pytest.fixture
def contract(working_directory, vendor):
    Path("contract.pdf").write_bytes(data := make_contract(40, 27))
    media_id = inspect_attachment(foveate.attach(data)).id
    risk = {"summary": "4.75%", "source": {"media_id": media_id, "page": 27, "quote": CLAUSE}}
    search = ScriptedReply(calls=[("search_file", {"query": "early termination"})])
    vendor([search, json.dumps({"value": [risk]})])


@pytest.fixture
def ledger(working_directory, vendor):
    Path("ledger.csv").write_bytes(data := make_ledger(10_000)[0])
    arguments = {"id": inspect_attachment(foveate.attach(data)).id, "sql": "SUMMARIZE data"}
    vendor([ScriptedReply(calls=[("query_table", arguments)]), "Done."])


@pytest.fixture
def sdks():
    pytest.importorskip("langchain_anthropic")


@pytest.fixture
def whisper():
    pytest.importorskip("torch")


def make_page_param(page):
    """Return `page` as a test parameter, marked slow if it starts a subprocess or a service."""
    is_slow = page.parent.name == "recipes" or SLOW_EXAMPLE.search(page.read_text("utf-8"))
    marks = [pytest.mark.slow] if is_slow else []
    return pytest.param(page, id=get_page_name(page), marks=marks)


@pytest.mark.parametrize(
    "page",
    [make_page_param(page) for page in PAGES if PYTHON_BLOCK.search(page.read_text("utf-8"))],
)
async def test_page_examples_run(page, working_directory, vendor, request, monkeypatch):
    vendor()
    source = page.read_text("utf-8")
    for fixture_name in REQUIRED_FIXTURE.findall(source):
        request.getfixturevalue(fixture_name)
    if page.parent.name == "recipes" or page.name == "README.md":  # These are whole scripts.
        [script] = PYTHON_BLOCK.findall(source)
        process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return
    # The examples run in a registered module so that their type hints resolve.
    module = type(sys)("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for block in PYTHON_BLOCK.finditer(source):
        # The leading newlines make line numbers in tracebacks match the page.
        padded_source = "\n" * source.count("\n", 0, block.start(1)) + block[1]
        code = compile(
            padded_source, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True
        )
        if inspect.iscoroutine(result := eval(code, vars(module))):
            await result


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_page_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_manual_mentions_every_public_name():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in foveate.__all__ if not re.search(rf"\b{name}\b", manual)] == []


@pytest.mark.parametrize("model", [[], ["--model", "anthropic:claude-sonnet-4-6"]])
@pytest.mark.parametrize(
    ("example", "expected_output"),
    [("compare_images.py", "2 images"), ("client_screenshot.py", "Resumed")],
)
def test_example_program_runs(
    example, expected_output, model, working_directory, vendor, monkeypatch, capsys
):
    vendor(
        lambda request: "Done." if request.step else ScriptedReply(calls=[(request.tools[0], {})])
    )
    monkeypatch.setattr(sys, "argv", [example, *model])
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    assert expected_output in capsys.readouterr().out
