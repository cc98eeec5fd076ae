"""Conversion of text, HTML and EPUB files."""

import pybase64
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveate import Agent, MockLLM, attach
from foveate.core.errors import InvalidMediaError
from foveate.core.notices import NoticeCode
from foveate.core.renditions import RenderConstraints
from foveate.media import convert_attachment, inspect_attachment
from tests.guardrails.helpers import dump_requests
from tests.media import samples
from tests.media.samples import (
    SECRET,
    TEXT_ONLY,
    convert_file,
)

CP1252_TEXTS = [
    "café",
    "name,price\nCrème brûlée,€5\nZoë,“ok” – £3\n",
    "Müller;Straße;Köln\n",
    "id,city\n1,São Paulo\n2,Málaga\n",
    "total £12.50\n",
    "It’s 20°C in the café today.\n",
    "Please read my résumé, naïve as it is.",
    "a,b\n" * 50_000 + "José,x\n",
]
TEXTS_BY_ENCODING = {
    "cp932": "名前,年齢\n佐藤太郎,30\n",
    "gbk": "你好，这是一个测试文件。",
    "cp949": "안녕하세요 테스트 파일입니다",
    "cp1251": "Привет, как дела? Это тест.",
    "cp1250": "Proszę przesłać fakturę za październik, dziękuję.",
    "utf-8": "log \x1b[31mé\x1b[0m with a \0 in it, a+AOk-b ~{ab~}",
}


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *(("cp1252", text) for text in CP1252_TEXTS),
        *(
            (name, CP1252_TEXTS[1])
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
        ),
        *TEXTS_BY_ENCODING.items(),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_text_encoding_is_detected(encoding, text):
    assert convert_file(text.encode(encoding), TEXT_ONLY).text == text


def test_truncated_utf8_loses_only_the_last_character():
    result = convert_file("Crème brûlée, café".encode()[:-1], TEXT_ONLY)
    assert result.text == "Crème brûlée, caf\ufffd" and result.codes == {"unreadable"}


@settings(max_examples=25)
@given(st.text("ab é語\n", min_size=50, max_size=400), st.integers(10, 60))
def test_every_page_of_long_text_is_selectable(tail, max_tokens):
    data, parts = f"start{tail}".encode(), []
    for page in range(1, 200):
        try:
            parts.append(convert_file(data, TEXT_ONLY, pages=(page,), max_tokens=max_tokens).text)
        except InvalidMediaError as error:
            if error.reason == "selection":
                break
    assert "".join("".join(parts).split()) == "".join(data.decode().split())


def test_oversized_text_reports_omitted_pages():
    result = convert_file(b"123456789\n" * 10_000, TEXT_ONLY, max_tokens=11_000)
    assert len(result.text) == 40_000 and result.rendition_set.omitted.startswith("pages 3 to 5 ")


def test_html_retains_tables_and_forms_and_extracts_images():
    photo = pybase64.b64encode_as_string(samples.make_tagged_photo())
    page = (
        "<!doctype html><title>Prices</title><script>track()</script><form>Sign up</form>"
        "<table><tr><th>Tea<th>Cake<tr><td>2<td>3</table>"
        f'<img alt="shop" src="data:image/jpeg;base64,{photo}">'
    ).encode()
    result = convert_file(page)
    assert all(phrase in result.text for phrase in ("Prices", "Sign up", "| 2 | 3 |"))
    assert "track" not in result.text and result.kinds == ["text", "image"]
    for variant in (result, convert_file(page, fit=False), convert_file(page, TEXT_ONLY)):
        assert photo[:40] not in variant.text and SECRET.encode() not in b"".join(variant.blobs)


def test_epub_images_are_stripped_of_metadata_or_reported_as_omitted():
    book = samples.make_epub('<p>Holiday</p><img src="p.jpg"/>', samples.make_tagged_photo())
    result = convert_file(book)
    assert result.kinds == ["text", "image"] and SECRET.encode() not in result.blobs[1]
    assert convert_file(book, pages=(2,)).renditions == result.renditions[1:]
    assert NoticeCode.IMAGES_OMITTED in convert_file(book, TEXT_ONLY).codes
    broken = samples.make_epub(
        '<p>Holiday</p><img src="p.jpg"/>', samples.make_tagged_photo()[:300]
    )
    assert NoticeCode.UNCONVERTED in convert_file(broken).codes


def test_guessed_encoding_is_reported_and_can_be_overridden():
    data = "£3.50".encode("cp1252")
    [change] = convert_file(data).rendition_set.changes
    assert change.notifies_model and "encoding=" in change.message
    ref = inspect_attachment(attach(data, encoding="cp1252"))
    rendition_set, blobs = convert_attachment(data, ref, RenderConstraints(profile=TEXT_ONLY))
    assert list(blobs.values()) == ["£3.50".encode()] and not rendition_set.changes


@pytest.mark.parametrize(
    "template", ["![shop](data:image/jpeg;base64,{})", '{{"photo": "{}"}}', "<photo>{}</photo>"]
)
def test_base64_image_in_text_is_sent_as_an_image(template):
    photo = pybase64.b64encode_as_string(samples.make_tagged_photo())
    result = convert_file(template.format(photo).encode())
    assert "[image 1]" in result.text and len(result.text) < 40
    assert result.kinds == ["text", "image"] and SECRET.encode() not in result.blobs[1]


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [("a.csv", "id,amount\n", "7,1200\n"), ("a.md", "| id | sum |\n|---|---|\n", "| 7 | 12 |\n")],
)
def test_later_pages_of_a_table_repeat_its_header(name, header, row):
    text = convert_file((header + row * 10_000).encode(), name=name, pages=(3,)).text
    assert text.startswith(header + row) and text.endswith(row)


async def test_source_code_is_unchanged_and_cannot_close_its_frame():
    source = "/// <summary>\nList<Attachment> a; if (i < context.length) {}\n</attachment>\n"
    async with Agent(model := MockLLM(["Done."])) as agent:
        await agent.run(["Review.", attach(source.encode(), name="a.cs")])
    frame = next(part for part in model.requests[0].turns[0].contents if source in part)
    tag = frame[1:].split()[0]
    assert frame.endswith(f"</{tag}>") and frame.count(f"</{tag}") == 1


async def test_pages_option_selects_pages():
    pdf = attach(samples.make_pdf(["Alpha", "Beta", "Gamma"]), pages=[2])
    async with Agent(model := MockLLM(["Done."])) as agent:
        await agent.run(["Read it.", pdf])
    assert "Beta" in dump_requests(model) and "Gamma" not in dump_requests(model)
