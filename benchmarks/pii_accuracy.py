"""Measures the precision, recall and speed of `PII` on model-labelled text.

Run `python benchmarks/pii_accuracy.py`, with `--errors` to list each mistake. In `pii_cases`, a
line of `%%` separates cases and «value» marks personal data. A finding is correct if it covers a
marked value. The rules were adjusted to `tuning.txt`. Do not adjust them to `held_out.txt`: move
its cases to `tuning.txt` first, and write new ones.
"""

import asyncio
import re
import sys
import time
from pathlib import Path

from foveate import PII

CASES_DIRECTORY = Path(__file__).with_name("pii_cases")
MEGABYTE_UNITS = {
    "prose": "The committee met on Tuesday, reviewed the order, and approved 3 of 12 items.\n",
    "numeric CSV": "1704457845,88213,4417.25,9912837465,0.125\n",
    "CSV with a phone number in each row": "name,phone\n" + "Ada Byron,4155552671\n" * 1000,
    "international phone numbers": "Ada Byron +44 20 7946 0958\n",
}


def parse_case(case: str) -> tuple[str, list[tuple[int, int]]]:
    """Return the text without markers, and the span of each marked value."""
    values = enumerate(re.finditer("«.*?»", case))
    spans = [(value.start() - 2 * index, value.end() - 2 * index - 2) for index, value in values]
    return re.sub("[«»]", "", case), spans


async def report_accuracy(path: Path) -> None:
    cases = path.read_text(encoding="utf-8").split("\n%%\n")
    value_count = finding_count = 0
    missed: list[str] = []
    spurious: list[str] = []
    for text, spans in map(parse_case, cases):
        findings = await PII().scan(text)
        value_count, finding_count = value_count + len(spans), finding_count + len(findings)
        pairs = [(f, s) for f in findings for s in spans if f.start <= s[0] and s[1] <= f.end]
        missed += [text[slice(*span)] for span in spans if span not in [s for _, s in pairs]]
        spurious += [finding.text for finding in findings if finding not in [f for f, _ in pairs]]
    print(
        f"{path.stem}: {len(cases)} cases, "
        f"precision {finding_count - len(spurious)}/{finding_count}, "
        f"recall {value_count - len(missed)}/{value_count}"
    )
    if "--errors" in sys.argv:
        print(f"  missed: {missed}\n  spurious: {spurious}")


async def main() -> None:
    for path in sorted(CASES_DIRECTORY.glob("*.txt")):
        await report_accuracy(path)
    for name, unit in MEGABYTE_UNITS.items():
        start = time.process_time()
        await PII().scan(unit * (10**6 // len(unit)))
        print(f"{name}: {time.process_time() - start:.2f} CPU seconds per MB")


if __name__ == "__main__":
    asyncio.run(main())
