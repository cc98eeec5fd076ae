"""Measures the tokens, latency and ranking of `search_file` and `query_table`.

python -m benchmarks.large_files
"""

import asyncio
import json
import re
import sqlite3
import statistics
import tempfile
import time
from pydoc_data.topics import topics

import duckdb
import pypdfium2

from benchmarks.harness import format_ms, measure_time, print_header, print_row
from foveate import Agent, Citation, MockLLM, ToolCall, attach, look, query_table, search_file
from foveate.media import inspect_attachment
from foveate.media.search.index import build_index, search_pages
from tests.attachments.large_samples import CLAUSE, count_input_tokens, make_contract, make_ledger

QUESTION = "What is the penalty for early termination?"
SQL = "SELECT region, sum(amount) FROM data GROUP BY 1"
# Model-labelled questions about Python's language reference, each with a phrase from its evidence.
QUESTIONS = {
    "What happens to assertions when optimization is requested?": "emits no code for an assert",
    "How are names that begin with two underscores transformed in a class?": "name mangling",
    "When are the default values of parameters evaluated?": "evaluated from left to right when",
    "Which values are considered false in a Boolean operation?": "interpreted as false",
    "What does the debugger do with a blank line?": "blank line repeats the last command",
    "Which file does the debugger read at startup from my home directory?": "exists in the user",
    "How can a class avoid having a dictionary for each instance?": "deny the creation of",
    "What is the sign of the result of the modulo operator?": "same sign as its second operand",
    "What error do I get for raising zero to a negative power?": "to a negative power results",
    "Is the exception variable still available after the except clause?": "cleared at the end",
    "How do I print a number with commas between the thousands?": "comma for a thousands",
    "What happens if a class overrides equality but not hashing?": "implicitly set to",
    "Does NaN compare equal to itself?": "not equal to themselves",
    "Can a return in a finally clause discard an exception?": "saved exception is discarded",
    "What is returned when the separator is not found by partition?": "by two empty strings",
    "How do I pad a numeric string with zeros on the left?": "left filled with ASCII",
    "Are dictionaries ordered?": "preserve insertion order",
    "Is the sort of a list stable?": "guaranteed to be stable",
    "Why do all the rows change when I multiply a list of lists?": "referenced multiple times",
    "Where must a future statement appear?": "near the top of the module",
    "How is the metaclass of a class determined?": "most derived metaclass",
    "Can a lambda contain statements?": "cannot contain statements",
    "What is the meaning of a left shift by n bits?": "defined as multiplication with",
    "How does a context manager suppress an exception?": "wishes to suppress the exception",
    "Can a raw string end with a backslash?": "odd number of backslashes",
    "Are underscores allowed in integer literals?": "Underscores are ignored for determining",
    "What is printed for an exception that is raised in a finalizer?": "warning is printed to",
    "In which order are the operands of an assignment evaluated?": "right-hand side is evaluated",
    "How do I set a breakpoint that is removed after it is hit?": "Temporary breakpoint",
    "What does a dictionary subclass do for a missing key?": "subclass of dict defines a method",
}


async def measure_tokens():
    print_header("Task", "Requests", "Input tokens", "With the whole file", "Ratio")
    contract, ledger = attach(make_contract(600, 412)), attach(make_ledger(50_000)[0], name="a.csv")
    contract_id, ledger_id = inspect_attachment(contract).id, inspect_attachment(ledger).id
    clause_steps = [
        ToolCall("search_file", {"query": QUESTION}),
        ToolCall("look", {"id": contract_id, "pages": [412], "text_only": True}),
        json.dumps({"media_id": contract_id, "page": 412, "quote": CLAUSE}),
    ]
    sum_steps = [ToolCall("query_table", {"id": ledger_id, "sql": SQL}), "Done."]
    for name, file, steps, output_type in (
        ("Cite a clause in a 600-page PDF", contract, clause_steps, Citation),
        ("Grouped sum over 50,000 rows", ledger, sum_steps, None),
    ):
        model, tools = MockLLM(steps), [search_file, query_table, look]
        async with Agent(model, tools=tools, output_type=output_type) as agent:
            await agent.run([QUESTION, file])
        async with Agent(baseline := MockLLM(["Done."], image_support="no")) as agent:
            await agent.run([QUESTION, file])
        tokens, whole = count_input_tokens(model), count_input_tokens(baseline)
        print_row(name, len(steps), f"{tokens:,}", f"{whole:,}", f"{whole / tokens:.0f}x")


async def measure_calls(name, file, calls, run_baseline):
    """Time each call from the model's reply to its next request, so commits are included."""
    times = []

    def reply(request):
        times.append(time.perf_counter())
        return calls[len(times) - 1] if len(times) <= len(calls) else "Done."

    with tempfile.TemporaryDirectory() as directory:
        options = {"tools": [search_file, query_table], "database_url": f"sqlite:///{directory}/a"}
        async with Agent(MockLLM(reply, context_window=1_000_000), **options) as agent:
            start = time.perf_counter()
            await agent.run(["Go.", file])
    first, *later = (times[index + 1] - times[index] for index in range(len(calls)))
    _, baseline_seconds = await measure_time(lambda _: run_baseline(file.data), 1)
    timings = times[0] - start, first, statistics.median(later), baseline_seconds
    print_row(name, *map(format_ms, timings))


def search_with_fts5(data):
    """Extract the text layer without a layout, index it and search it once."""
    texts = (page.get_textpage().get_text_range() for page in pypdfium2.PdfDocument(data))
    create_plain_ranker(texts)(QUESTION)


def query_with_duckdb(data):
    with tempfile.NamedTemporaryFile(suffix=".csv") as file, duckdb.connect() as db:
        file.write(data)
        file.flush()
        db.read_csv(file.name).query("data", SQL).fetchall()


def create_plain_ranker(pages):
    db = sqlite3.connect(":memory:")
    db.execute("CREATE VIRTUAL TABLE pages USING fts5(text)")
    db.executemany("INSERT INTO pages VALUES (?)", zip(pages))

    def rank_pages(query):
        expression = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query))
        statement = "SELECT text FROM pages WHERE pages MATCH ? ORDER BY rank LIMIT 5"
        return [text for (text,) in db.execute(statement, [expression])]

    return rank_pages


def measure_ranking():
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    pages = re.findall(r".{1,3000}(?:\. |$)|.{3000}", text)
    index = build_index(pages)
    rankers = {
        "foveate": lambda query: [match.text for match in search_pages(index, query, 5)],
        "Plain FTS5 BM25": create_plain_ranker(pages),
    }
    questions = {query: evidence for query, evidence in QUESTIONS.items() if evidence in text}
    print_header(f"{len(questions)} questions, {len(pages)} pages", "First", "In the first five")
    for name, rank_pages in rankers.items():
        hits = [[evidence in page for page in rank_pages(q)] for q, evidence in questions.items()]
        print_row(name, sum(any(found[:1]) for found in hits), sum(map(any, hits)))


async def main():
    measure_ranking()
    await measure_tokens()
    titles = "Ingestion and preview", "First call", "Later calls", "pdfium and FTS5, or DuckDB"
    print_header("On SQLite, wall ms", *titles)
    searches = [ToolCall("search_file", {"query": f"{QUESTION} {n}"}) for n in range(6)]
    for count in (100, 1000):
        contract = attach(make_contract(count, 70))
        await measure_calls(
            f"`search_file`, {count:,} PDF pages", contract, searches, search_with_fts5
        )
    for count in (50_000, 500_000):
        ledger = attach(make_ledger(count)[0], name="a.csv")
        arguments = {"id": inspect_attachment(ledger).id}
        calls = [ToolCall("query_table", arguments | {"sql": f"{SQL} LIMIT {n}"}) for n in range(6)]
        await measure_calls(f"`query_table`, {count:,} CSV rows", ledger, calls, query_with_duckdb)


if __name__ == "__main__":
    asyncio.run(main())
