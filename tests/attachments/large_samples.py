"""Seeded large files for the search and SQL tests and benchmarks."""

import io
import random

import msgspec
from reportlab.pdfgen.canvas import Canvas

CLAUSE = "Early termination incurs a penalty of 4.75% of the remaining fees."
REGIONS = ("East", "North", "South", "West")
_WORDS = (  # noqa: SIM905
    "the party shall deliver services under this agreement and any notice of payment within days "
    "supplier customer liability termination fees invoice schedule confidential law penalty of to"
).split()


def make_contract(page_count, clause_page):
    """Return a PDF with about 3,400 characters on each page, and a bookmark on every fifth."""
    generator, canvas = random.Random(0), Canvas(buffer := io.BytesIO(), invariant=True)
    for number in range(1, page_count + 1):
        lines = [" ".join(generator.choices(_WORDS, k=11)) for _ in range(46)]
        if number == clause_page:
            lines[20] = CLAUSE
        if number % 5 == 1:
            canvas.bookmarkPage(str(number))
            canvas.addOutlineEntry(f"Article {number // 5 + 1}", str(number))
        text = canvas.beginText(50, 790)
        text.textLines(lines)
        canvas.drawText(text)
        canvas.showPage()
    canvas.save()
    return buffer.getvalue()


def make_ledger(row_count):
    """Return a CSV file, and the total cents of each region."""
    generator, totals = random.Random(0), dict.fromkeys(REGIONS, 0)
    lines = ["id,date,region,customer,quantity,amount"]
    for index in range(row_count):
        region, cents = generator.choice(REGIONS), generator.randrange(-5000, 900_000)
        totals[region] += cents
        date, customer = f"2026-{index % 12 + 1:02}-15", f"Customer {generator.randrange(900)}"
        lines.append(f"{index:06},{date},{region},{customer},{index % 9},{cents / 100:.2f}")
    return "\n".join(lines).encode(), totals


def count_input_tokens(model):
    """Estimate the text tokens of all requests to a `MockLLM`, at four bytes for each."""
    return sum(
        len(msgspec.json.encode([r.system, r.tools, r.output_schema, [t.parts for t in r.turns]]))
        // 4
        for r in model.requests
    )
