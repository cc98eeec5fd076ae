import pytest

from tests.media import samples

CLAUDE = ("-m", "anthropic:claude-sonnet-4-6")


def test_inspect_needs_no_key_and_sends_and_stores_nothing(foveate):
    text = foveate(
        "inspect", "large.png", "report.pdf", *CLAUDE, env=foveate.env_without_keys
    ).stdout
    assert "image/png, 4000x3000" in text and "2 pages" in text and "reason " in text
    assert "2 files for anthropic:claude-sonnet-4-6: about " in text
    assert "local:" in foveate("inspect", "photo.jpg", env=foveate.env_without_keys).stdout
    assert not foveate.server.requests
    assert not (foveate.directory / "runs.db").exists()


@pytest.mark.parametrize("model", ["anthropic:claude-sonnet-4-6", "openai:gpt-4o"])
def test_out_option_writes_the_same_bytes_that_ask_sends(foveate, model):
    (report,) = foveate.run_json("inspect", "large.png", "-m", model, "--out", "converted")["files"]
    foveate("ask", "Hi", "-m", model)
    foveate("ask", "Hi", "large.png", "-m", model)
    text_request, request = foveate.server.requests
    assert [(foveate.directory / p).read_bytes() for p in report["written"]] == [
        request.images[0].data
    ]
    label_tokens = request.input_tokens - text_request.input_tokens - report["tokens"]
    assert 0 <= label_tokens < 40
    assert report["cost_usd"] > 0


def test_cost_includes_the_cache_write_premium(foveate):
    (report,) = foveate.run_json("inspect", "large.png", *CLAUDE)["files"]
    assert report["cost_usd"] == pytest.approx(report["tokens"] * 3 * 1.25 / 1e6)


def test_unknown_token_formula_gives_no_estimate(foveate):
    (report,) = foveate.run_json(
        "inspect", "-", "-m", "ollama:new", stdin=samples.make_tagged_photo()
    )["files"]
    assert report["pieces"] and (report["tokens"], report["cost_usd"]) == (None, None)


def test_omitted_pages_are_reported(foveate):
    text = foveate(
        "inspect", "report.pdf", *CLAUDE, "--set", "max_pages=1", "--set", "max_images=1"
    )
    assert "page 2" in text.stdout


def test_invalid_file_does_not_prevent_other_reports(foveate):
    (foveate.directory / "cut.png").write_bytes(
        samples.encode_image(samples.make_noise(99, 99))[:200]
    )
    result = foveate("inspect", "cut.png", "photo.jpg", *CLAUDE, exit_code=1)
    assert result.stderr.startswith("error: cut.png: ")
    assert "photo.jpg" in result.stdout


def test_unreadable_path_is_named_once(foveate):
    assert foveate.expect_error("inspect", "missing.png").count("missing.png") == 1


def test_encrypted_pdf_requires_a_password(foveate):
    writer = pytest.importorskip("pypdf").PdfWriter(foveate.directory / "report.pdf")
    writer.encrypt("sesame", algorithm="RC4-128")
    writer.write(foveate.directory / "locked.pdf")
    assert "password" in foveate.expect_error("inspect", "locked.pdf")
    (report,) = foveate.run_json("inspect", "locked.pdf", "--password", "sesame")["files"]
    assert report["pieces"][0]["pages"] == 2
    foveate("ask", "Sum up", "locked.pdf", env={"FOVEATE_PDF_PASSWORD": "sesame"})
    assert not foveate.server.requests[0].pdfs[0].encrypted


def test_inspect_imports_neither_the_agent_nor_the_http_client(foveate):
    foveate.use_subprocess = True
    imports = foveate("inspect", "photo.jpg", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "foveate.attachments.pipeline" in modules
    assert modules.isdisjoint({"aiohttp", "foveate.agent", "rich.progress"})
