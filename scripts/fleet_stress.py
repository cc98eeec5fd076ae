"""Three workers finish 200 runs with 3 MB screenshots, while one worker is killed.

It starts its own Temporal, Postgres and S3 servers. The assertions are in
`tests/store/worker_trial.py`.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.store.worker_trial import run_trial
from tests.support.services import Backend, temporal

RUN_COUNT = 200


async def main(directory):
    backend = await Backend.create("postgres+s3", directory)
    with temporal() as server:
        interrupted_count = await run_trial(
            backend, directory / "audit.log", server.address, RUN_COUNT
        )
    print(
        f"All {RUN_COUNT} runs finished. The kill interrupted {interrupted_count} tool calls, and"
        " no tool ran twice."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        asyncio.run(main(Path(temporary_directory)))
