"""`search_file`, previews and citations, through an agent."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from foveate import (
    PII,
    Agent,
    Citation,
    MediaPolicy,
    MockLLM,
    SecretDetection,
    ToolCall,
    attach,
    look,
    search_file,
)
from foveate.attachments.conversion_runner import ConversionRunner
from foveate.attachments.large_files import page_texts
from foveate.core.errors import OutputError
from foveate.media import inspect_attachment
from foveate.media.search.index import build_index, search_pages, select_passages
from foveate.media.search.revisions import get_current_text
from foveate.media.search.tokens import find_quote
from tests.attachments.large_samples import CLAUSE, count_input_tokens, make_contract
from tests.guardrails.helpers import dump_requests, get_sent_media
from tests.media.office_samples import make_docx, make_paragraph, make_run
from tests.media.samples import encode_image, get_corpus_path, make_audio_video, make_pdf, make_zip

FILLER = "The parties agree to the general terms that follow.\n"
PAGES = [
    "Notice of termi-\nnation must be in writing.",
    "Die Kündigungsfrist für Herrn MÜLLER beträgt drei Monate.",
    "Invoice INV-2024-0042 is for 10,500 in FY2024.",
    "Invoice INV-2024-0043, page 0042 of 2024, invoice, invoice.",
    "本契約の解約には三十日前の\n通知が必要です。",
    "A long-\nterm lease, and the ﬁnal payment.",
    "The lease is long. Each term is a lease term, and terminations are rare.",
    *[FILLER] * 10,
]


class Finding(BaseModel):
    answer: str
    sources: list[Citation]


def get_id(attachment):
    return inspect_attachment(attachment).id


def format_answer(media_id, page, quote, **extra):
    source = {"media_id": media_id, "page": page, "quote": quote, **extra}
    return json.dumps({"answer": "Yes.", "sources": [source]})


async def run_search(files, arguments, **options):
    """Return the run's result, and the text that the model received for the search."""
    model = MockLLM([ToolCall("search_file", arguments), "Done."])
    async with Agent(model, tools=[search_file], **options) as agent:
        result = await agent.run(["Find it.", *files])
    return result, model.requests[-1].turns[-1].text


@pytest.mark.parametrize(
    ("query", "expected_page"),
    [
        ("notice of termination", 1),
        ("How must a notice be given?", 1),
        ("muller kundigungsfrist", 2),
        ("INV-2024-0042", 3),
        ("10500", 3),
        ("fy 2024", 3),
        ("三十日前の通知", 5),
        ("解約の条件は何ですか", 5),
        ("long-term lease", 6),
        ('what about the "final payment"?', 6),
        ("What is on page 7?", 7),
    ],
)
def test_expected_page_ranks_first(query, expected_page):
    assert search_pages(build_index(PAGES), query, 5)[0].number == expected_page


@settings(max_examples=60, derandomize=True)
@given(st.text(max_size=40), st.text(min_size=1, max_size=600))
def test_any_query_is_text_and_selects_a_span(query, text):
    assert {match.number for match in search_pages(build_index([text]), query, 5)} <= {1}
    [passage] = select_passages([text], query)
    assert 0 <= passage.start < passage.end <= len(text)


@pytest.mark.parametrize(
    ("quote", "is_found"),
    [
        ("the long-term fee is $1,200.50", True),
        ("It is ILLEGAL; the long-term fee", True),
        ("Net loss -300 within 130 days", True),
        ("legal", False),
        ("30 days", False),
        ("fee is $1,200", False),
        ("Net loss 300", False),
        ("300 within", False),
        ("It is ... the long-term fee", False),
        ("...", False),
    ],
)
def test_quote_must_have_the_same_words_and_numbers(quote, is_found):
    page = (
        "It is illegal: the long-\nterm **fee** is $1,200.50.\n| Net loss | −300 | within 130 days"
    )
    assert find_quote([page], quote, 1) == (1 if is_found else None)


@pytest.mark.parametrize("page_count", [40, pytest.param(600, marks=pytest.mark.slow)])
async def test_clause_is_found_and_cited_in_under_10000_tokens(page_count):
    page = page_count * 2 // 3
    contract = attach(make_contract(page_count, page), name="contract.pdf")
    media_id = get_id(contract)
    model = MockLLM(
        [
            ToolCall("search_file", {"query": "What is the penalty for early termination?"}),
            ToolCall("look", {"id": media_id, "pages": [page], "text_only": True}),
            format_answer(media_id, page, CLAUSE),
        ],
        pdf=True,
    )
    async with Agent(model, tools=[search_file, look], output_type=Finding) as agent:
        result = await agent.run(["What is the early termination penalty?", contract])
    first, second, third = (request.turns[-1].text for request in model.requests)
    assert "Article 5: page 21" in first and f"It has {page_count} pages" in first
    assert f"1. {media_id}, page {page}" in second and "4.75%" in second and "4.75%" in third
    assert result.output.sources[0].verified and "preview" in {n.code for n in result.notices}
    assert not get_sent_media(model) and count_input_tokens(model) < 10_000


async def test_file_is_sent_whole_without_the_tools_or_under_the_limit():
    file = attach((FILLER * 5000 + "The end.").encode())
    for options in (
        {"tools": [look]},
        {"tools": [search_file], "media": MediaPolicy(max_inline_tokens=100_000)},
    ):
        async with Agent(model := MockLLM(["Done."]), **options) as agent:
            await agent.run(["Read.", file])
        assert "The end." in dump_requests(model)


@pytest.mark.parametrize(("max_inline_tokens", "is_previewed"), [(2000, True), (5000, False)])
async def test_pdf_is_not_converted_if_its_text_requires_a_preview(
    monkeypatch, max_inline_tokens, is_previewed
):
    conversions, convert = [], ConversionRunner.convert_attachment
    monkeypatch.setattr(
        ConversionRunner, "convert_attachment", lambda *a: conversions.append(a) or convert(*a)
    )
    model, policy = (
        MockLLM(["Done."], image_support="no"),
        MediaPolicy(max_inline_tokens=max_inline_tokens),
    )
    async with Agent(model, tools=[search_file], media=policy) as agent:
        result = await agent.run(["Read.", attach(make_contract(4, 4))])
    assert ("preview" in {notice.code for notice in result.notices}) == is_previewed
    assert (CLAUSE in dump_requests(model)) != is_previewed
    assert len(conversions) == (0 if is_previewed else 1)


async def test_all_attachments_and_members_are_searched():
    archive = attach(make_zip({"a.txt": FILLER, "b.pdf": make_pdf(["Cover", "Valve V-17 failed"])}))
    note = attach(b"Order a valve.")
    _, text = await run_search([note, archive], {"query": "valve V-17"})
    assert f'1. {get_id(archive)}, page 4, in "b.pdf", exact: Valve V-17 failed' in text
    assert f"2. {get_id(note)}, page 1: Order a valve." in text


async def test_unsearched_pages_are_named(monkeypatch):
    from PIL import Image

    monkeypatch.setattr(page_texts, "is_ocr_installed", lambda: False)
    image = attach(encode_image(Image.new("RGB", (60, 60))))
    _, text = await run_search([image], {"query": "total"})
    assert f"Not searched in {get_id(image)}: pages without text" in text and "page 1." in text


@pytest.mark.slow
async def test_scan_is_searched_through_ocr():
    pytest.importorskip("rapidocr")
    _, text = await run_search(
        [attach(get_corpus_path("ocr-phototest.tif"))], {"query": "lazy fox"}
    )
    assert "page 1, read by OCR" in text and "lazy" in text


async def test_audio_is_searched_through_one_transcript():
    requests = []

    def transcribe(request):
        requests.append(request)
        return "The delivery moves to Thursday."

    files, policy = [attach(make_audio_video("mp4", 1))], MediaPolicy(on_unsupported=transcribe)
    _, text = await run_search(files, {"query": "delivery day"}, media=policy)
    assert "transcript: The delivery moves to Thursday." in text and len(requests) == 1


async def test_results_are_blobs_that_a_purge_deletes(tmp_path):
    path = tmp_path / "runs.db"
    file = attach((FILLER * 5000 + "The passphrase is zebra.").encode())
    model = MockLLM([ToolCall("search_file", {"query": "passphrase"}), "Done.", "Again."])
    async with Agent(model, tools=[search_file], database_url=f"sqlite:///{path}") as agent:
        result = await agent.run(["Find it.", file])
        assert "zebra" in dump_requests(model) and "zebra" not in repr(result.messages)
        await agent.blobs.purge(result.messages[0].media[0], reason="test")
        await agent.run("And?", runs=result.runs)
    assert "zebra" not in repr(model.requests[-1])
    assert not any(b"zebra" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


async def test_index_is_built_once(monkeypatch):
    builds, build = [], page_texts.PageTextService._build_index
    monkeypatch.setattr(
        page_texts.PageTextService, "_build_index", lambda *a: builds.append(a) or build(*a)
    )
    calls = [ToolCall("search_file", {"query": query}) for query in ("terms", "parties")]
    async with Agent(MockLLM([calls, "Done."] * 2), tools=[search_file]) as agent:
        for _ in range(2):
            result = await agent.run(["Find it.", attach(FILLER.encode())])
    assert len(builds) == 1 and result.messages[2].text == "Matches: 1."


async def test_snippet_cannot_separate_a_value_from_its_context():
    rows = "".join(f"Person {index},{4155552600 + index},active\n" for index in range(99))
    key = "-----BEGIN RSA PRIVATE KEY-----\n" + "MIIEowIBAAKCAQEA zebra 0123456789\n" * 40
    text = f"name,phone,state\n{rows}Zebra,2125550199,jane@example.com\n"
    files = [
        attach(text.encode(), name="a.csv"),
        attach(f"{key}-----END RSA PRIVATE KEY-----".encode()),
    ]
    guardrails = [PII(), SecretDetection(action="redact")]
    _, text = await run_search(files, {"query": "zebra"}, guardrails=guardrails)
    assert "Zebra,[PHONE_NUMBER#" in text and "<<EMAIL_ADDRESS_1>>" in text
    assert not any(value in text for value in ("2125550199", "41555526", "jane@", "MIIE"))


async def test_wrong_citation_is_sent_back_for_correction():
    pdf = attach(make_pdf(["Cover", "Pay within 30 days"]))
    media_id = get_id(pdf)
    answers = [(1, "within 30 days"), (2, "within 90 days"), (2, "within 30 days")]
    model = MockLLM([format_answer(media_id, *answer) for answer in answers])
    async with Agent(model, output_type=Finding) as agent:
        result = await agent.run(["When?", pdf])
        assert (await agent.get_result(result.run_id)).output == result.output
    corrections = [request.turns[-1].text for request in model.requests[1:]]
    assert "is on page 2" in corrections[0] and "is not on page 2" in corrections[1]
    assert result.output.sources[0].verified
    assert "verified" not in json.dumps(model.requests[0].output_schema)


@pytest.mark.parametrize(("media_id", "page"), [("doc_000000000000", 1), (None, 9)])
async def test_uncorrected_citation_raises(media_id, page):
    pdf = attach(make_pdf(["Cover"]))
    model = MockLLM([format_answer(media_id or get_id(pdf), page, "Invented")] * 3)
    async with Agent(model, output_type=Finding) as agent:
        with pytest.raises(OutputError, match="Citation 1"):
            await agent.run(["When?", pdf])


@pytest.mark.parametrize(
    ("quote", "is_verified"),
    [
        ("costs 60", True),
        ("costs 70", False),
        ("~~70~~ 60", False),
        ("within 90 days", True),
        ("[inserted by Ada: 90] days", True),
        ("30", False),
    ],
)
async def test_citation_of_struck_out_text_is_unverified(quote, is_verified):
    runs = [
        *(make_run("It costs "), make_run("70", "<w:strike/>"), make_run(" 60 within ")),
        f'<w:del w:author="Ada">{make_run("30")}</w:del>',
        f'<w:ins w:author="Ada">{make_run("90")}</w:ins>',
        make_run(" days."),
    ]
    document = attach(make_docx(make_paragraph("".join(runs))))
    model = MockLLM([format_answer(get_id(document), 1, quote)])
    async with Agent(model, output_type=Finding) as agent:
        result = await agent.run(["How much?", document])
    assert result.output.sources[0].verified is is_verified


@pytest.mark.parametrize(
    ("pages", "expected"),
    [
        (["a ~~b", "c~~ d ~~e", "f~~"], " d "),
        (["~~~\ncode ~~x", "a ~~b~~ c ~ d"], "a  c ~ d"),
        ([None, "a[hidden, deleted by A, B: [[image 1]](u) b]c[moved away: d]"], "ac"),
        (["", "a\n[deleted by A]\n\n| 1 |\n\n[End of deleted by A]"], "a\n"),
        (
            ["", "[inserted by A, deleted by B: a]1[moved here: 2]0 [deleted files]"],
            "120 [deleted files]",
        ),
    ],
)
def test_current_text_omits_only_removed_spans(pages, expected):
    assert get_current_text(pages, 2) == expected


async def test_citation_of_a_page_without_text_is_unverified():
    from PIL import Image

    image = attach(encode_image(Image.new("RGB", (60, 60))))
    model = MockLLM([format_answer(get_id(image), 1, "Total 5", verified=True)])
    async with Agent(model, output_type=Finding) as agent:
        result = await agent.run(["What?", image])
    assert result.output.sources[0].verified is False


async def test_text_has_page_labels_when_the_output_has_citations():
    file = attach((FILLER * 500 + "The end.").encode())
    model = MockLLM([format_answer(get_id(file), 2, "The end.")])
    async with Agent(model, output_type=Finding) as agent:
        result = await agent.run(["What?", file])
    assert "page 2 of 2" in dump_requests(model) and result.output.sources[0].verified


@pytest.mark.parametrize(
    ("page", "misquote"),
    [
        ("Net loss (1,200)", "Net loss 1,200"),
        ("($1,200) in 2025", "$1,200 in 2025"),
        ("Net loss \u20131,200", "Net loss 1,200"),
        ("a rate of .5%", "a rate of 5%"),
        ("a fee of \u20b9500", "a fee of 500"),
        ("width 5 \u00b1 1", "width 5 1"),
    ],
)
def test_quote_cannot_change_an_amount(page, misquote):
    assert find_quote([page], page, 1) == 1
    assert find_quote([page], misquote, 1) is None
