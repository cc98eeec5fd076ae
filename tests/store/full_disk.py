"""Fills the small file system at `sys.argv[1]` with runs, and then recovers without more space."""

import asyncio
import itertools
import shutil
import sys

import pytest

from foveate import Agent, MockLLM, StoreError
from tests.store.common import NO_GRACE_PERIOD
from tests.support.fixtures import make_image


async def fill_and_recover(directory):
    seeds = itertools.count()

    async def store_image():
        return await agent.run([make_image(next(seeds), size=(400, 400), noise=200_000)])

    async with Agent(
        MockLLM(lambda request: "ok"), database_url=f"sqlite:///{directory}/a"
    ) as agent:
        results = []
        with pytest.raises(StoreError, match="disk is full"):
            while True:
                results.append(await store_image())
        assert await agent.blobs.purge(results[0].messages[0].media[0])
        for result in results:
            await agent.store.delete_run(result.run_id)
        collected = await agent.blobs.collect_garbage(older_than=NO_GRACE_PERIOD)
        assert collected.deleted_blobs == len(results) - 1
        assert shutil.disk_usage(directory).used < 1_000_000
        assert (await store_image()).answer == "ok"


if __name__ == "__main__":
    asyncio.run(fill_and_recover(sys.argv[1]))
