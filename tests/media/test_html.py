"""HTML gives the values that a browser displays."""

from pathlib import Path

import cssselect
import lxml.html
import pytest

from foveate.media.converters.html import read_html
from foveate.media.converters.html.selectors import SelectorMatcher
from tests.media.samples import TEXT_ONLY, convert_file

CASES = Path(__file__).parent / "cases"


def convert_html(body):
    return convert_file(body.encode(), TEXT_ONLY, name="page.html")


def test_borderless_table_retains_its_columns():
    text = convert_file(CASES / "html_borderless_table.html").text
    assert "| Details | Debit | Credit |\n| Transfer A | 250 |  |\n| Transfer B |  | 250 |" in text


@pytest.mark.parametrize(
    "body",
    [
        "<s>70</s> 60",
        "<del>70</del> 60",
        '<span style="text-decoration: line-through">70</span> 60',
        "<style>p .old { text-decoration-line: line-through }</style><p><u class=old>70</u> 60",
    ],
)
def test_strikethrough_is_retained(body):
    assert convert_html(body).text == "~~70~~ 60"


def test_row_span_does_not_shift_later_cells():
    text = convert_html(
        "<table><tr><th>Region<th>Name<th>Sales<tr><td rowspan=2>East<td>Ada<td>1"
        "<tr><td>Ben<td>2</table>"
    ).text
    last_row = [cell.strip() for cell in text.splitlines()[-1].strip("|").split("|")]
    assert last_row[0].startswith("East") and last_row[1:] == ["Ben", "2"]


def test_pipe_in_a_cell_does_not_add_a_column():
    text = convert_html("<table><tr><th>A<th>B<tr><td>x|y<td>2</table>").text
    assert text.splitlines()[-1] == r"| x\|y | 2 |"


def test_check_boxes_have_their_state():
    text = convert_html("<input type=checkbox>Yes <input type=checkbox checked>No").text
    assert text == "☐ Yes ☑ No"


def test_unconverted_elements_are_counted():
    result = convert_html("<p>Sales</p><canvas></canvas><iframe src=a></iframe><iframe src=b>")
    [change] = [change for change in result.rendition_set.changes if change.notifies_model]
    assert change.message == "1 canvas and 2 frames were not converted."


def test_content_after_the_end_tag_is_retained():
    assert "Total 5" in convert_html("<html><body><p>Invoice</body></html><p>Total 5").text


def test_amount_that_is_split_over_cells_is_joined():
    text = convert_html(
        "<table><tr><td><td colspan=3>2025<td><td colspan=3>2024"
        "<tr><td>Net loss<td>$<td>(1,200<td>)<td>&nbsp;<td>$<td>300<td>"
        "<tr><td>Other<td colspan=2>45<td><td><td colspan=2>(7.5<td>)%"
        "<tr><td>Tax<td><td>9<td><td><td><td>8<td></table>"
    ).text
    assert text.splitlines()[0] == "|  | 2025 | 2024 |"
    assert text.endswith("| Net loss | $(1,200) | $300 |\n| Other | 45 | (7.5)% |\n| Tax | 9 | 8 |")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("<tr><td>A<td>250<td colspan=2>", "| A | 250 |  |"),
        ("<tr><td>A<td style='visibility:hidden'>0<td><td>250", "| A |  | 250 |"),
        ("<td>A<td><td><td>250", "| A |  | 250 |"),
        ("<tr><td><table><tr><td>A<tr><td>B</table><td><td><td>250", "| A<br>B |  | 250 |"),
        ("<tr><td>A<td>$<td><td>250", "| A | $ | 250 |"),
        (
            "<tr><td>A<td><i class='fa fa-check'></i><td><td><span aria-label=No></span>",
            "| A | [icon: fa-check] | [icon: No] |",
        ),
    ],
)
def test_value_stays_in_its_column(rows, expected):
    text = convert_html(f"<table><tr><td>Item<td>Debit<td><td>Credit</tr>{rows}</table>").text
    assert text.splitlines()[-1] == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("50 <span style='font-family:\"Symbol\"'><span>m</span></span>g", "50 \u00b5g"),
        ("<font face=Symbol>\u00b1<span style='font:7pt Arial'>m</span></font>", "\u00b1m"),
        ("<HTML><BODY><P>one</P></BODY></HTML><P>two", "one\n\ntwo"),
        ("<style>a{display:block}</style>0<a>12</a><a>34</a>", "0 12 34"),
        ("<div style='display:flex'>Qty<span>5</span><span>10</span></div>", "Qty 5 10"),
        ("<p style='display:flex'><span>$</span><span>19</span><span>.99</span>", "$19.99"),
        ("1<b>2</b>00, -<b>5</b> and <b>7</b>.", "1200, -5 and **7**."),
        ("<ol start=5><li>a<li value=9>b</ol>", "- (5) a\n- (9) b"),
        ("<ol type=i reversed><li>a<li>b</ol>", "- (ii) a\n- (i) b"),
        ("<style>@media screen{u{text-decoration:line-through}}</style><u>70</u>", "~~70~~"),
        ("<p>first&#12;<span hidden>x</span>second\x0bthird", "first second third"),
    ],
)
def test_text_is_what_a_browser_displays(body, expected):
    assert convert_html(body).text == expected


@pytest.mark.parametrize(
    "selector",
    [
        "div div b",
        "div > .a",
        ".a + *",
        ".a ~ b",
        ".a ~ .a + b",
        "b:first-child",
        "div :last-child",
        ":nth-child(2n + 1)",
        "b:nth-last-of-type(2)",
        "div:not(:only-child) > b:only-of-type",
    ],
)
def test_selector_matches_the_same_elements_as_its_xpath(selector):
    inner = "<div><b></b><i class=a></i><b class=a></b><b></b></div>"
    root = lxml.html.document_fromstring(f"<div class=a>{inner}<b></b>{inner}</div><b></b>")
    expected = root.xpath(cssselect.HTMLTranslator().css_to_xpath(selector))
    assert expected
    assert SelectorMatcher(root).select_elements(*cssselect.parse(selector)) == expected


@pytest.mark.parametrize("other", ["<b>x</b>", "<b>\\</b>", "<caption>x</caption>", "<xmp>x</xmp>"])
def test_cell_is_converted_independently_of_other_cells(other):
    cells = f"<td><a href=/a>one</a> a[1]</td><td>{other}</td><td><p><i>two</i></p></td>"
    text = convert_html(f"<table><tr>{cells}</tr></table>").text
    assert text.startswith("| [one](/a) a[1] | ") and " | *two* |" in text


@pytest.mark.parametrize("template", ['<p style="{}">', "<style>p {{ {} }}</style><p>"])
@pytest.mark.parametrize(
    ("style", "is_hidden"),
    [
        ("opacity: 0", True),
        ("OPACITY:0.0 !important", True),
        ("color: transparent", True),
        ("color: rgba(9, 9, 9, 0)", True),
        ("color: rgb(9 9 9 / 0%)", True),
        ("color: #ffffff00", True),
        ("font-size: 0", True),
        ("font-size: 1px", True),
        ("position: absolute; left: -9999px", True),
        ("position: fixed; top: -100em", True),
        ("text-indent: -999px", True),
        ("position: absolute; clip: rect(0 0 0 0)", True),
        ("max-height: 0; overflow: hidden", True),
        ("opacity: 0.5; color: rgb(255, 0, 0); font-size: 0.8em", False),
        ("opacity: 1; color: #ffff00; font-size: 100%; left: -20px", False),
        ("opacity: 0; animation: fade-in 1s forwards", False),
        ("color: transparent; background-clip: text", False),
        ("background-color: transparent; max-height: 0", False),
    ],
)
def test_invisible_text_is_labelled(template, style, is_hidden):
    text = convert_html(template.format(style) + "Pay <b>now</b>").text
    assert text == ("[hidden: Pay **now**]" if is_hidden else "Pay **now**")


@pytest.mark.parametrize(
    "body",
    [
        '<div style="font-size: 0"><p style="font-size: 14px">Pay</p></div>',
        "<style>p { opacity: 0; left: -999px } .a { opacity: 1; left: 0 }</style><p class=a>Pay",
        '<style>p { color: transparent }</style><p style="color: red">Pay',
        '<style>p { font-size: 0 } .on { font-size: 24px }</style><p class="on">Pay',
    ],
)
def test_overridden_style_does_not_hide_text(body):
    assert convert_html(body).text == "Pay"


def test_nested_graphics_are_one_graphic():
    content = read_html("<svg>" * 500 + "<text>Q1</text>")
    assert (content.text, +content.unconverted) == ("Q1", {"inline SVG graphic": 1})
