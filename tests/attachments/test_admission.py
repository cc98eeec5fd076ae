import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveate.concurrency.admission import AdmissionQueue, QueueFullError


def make_queue(**options):
    defaults = {"capacity": 100, "small_size": 5, "max_tasks": 4, "max_tasks_per_owner": 2}
    return AdmissionQueue(**defaults | options)


async def start_task(queue, size, owner, admitted):
    async def hold_admission():
        async with queue.admit_task(size, owner):
            admitted.append((owner, size))
            await asyncio.Event().wait()

    task = asyncio.create_task(hold_admission())
    await asyncio.sleep(0)
    return task


async def stop_tasks(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    for _ in range(5):
        await asyncio.sleep(0)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 150), st.sampled_from("abc"), st.booleans()), max_size=15))
def test_limits_always_hold_and_every_task_that_is_not_cancelled_runs(jobs):
    queue, running, finished = make_queue(), [], []

    async def run_job(index, size, owner):
        async with queue.admit_task(size, owner):
            running.append(job := (index, size, owner))
            large_sizes = [size for _, size, _ in running if size > 5]
            assert len(large_sizes) <= 1 or sum(large_sizes) <= 100
            assert len(running) <= 4 and sum(job[2] == owner for job in running) <= 2
            try:
                for _ in range(index % 4):
                    await asyncio.sleep(0)
            finally:
                running.remove(job)
        finished.append(index)

    async def run_jobs():
        tasks = [asyncio.create_task(run_job(i, *job[:2])) for i, job in enumerate(jobs)]
        await asyncio.sleep(0)
        for task, (_, _, is_cancelled) in zip(tasks, jobs, strict=True):
            if is_cancelled:
                task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        assert not [result for result in results if isinstance(result, Exception)]

    asyncio.run(run_jobs())
    assert {i for i, job in enumerate(jobs) if not job[2]} <= set(finished)


async def test_one_owner_delays_neither_a_small_task_nor_the_turn_of_another_owner():
    queue, admitted = make_queue(), []
    first, *others = [await start_task(queue, 90, "a", admitted) for _ in range(3)]
    others += [
        await start_task(queue, 1, "b", admitted),
        await start_task(queue, 50, "c", admitted),
    ]
    assert admitted == [("a", 90), ("b", 1)]
    await stop_tasks(first)
    assert admitted[2:] == [("c", 50)]
    await stop_tasks(*others)


async def test_full_queue_rejects_a_task_that_would_wait():
    queue, admitted = make_queue(max_waiting=1), []
    tasks = [await start_task(queue, 90, owner, admitted) for owner in "ab"]
    with pytest.raises(QueueFullError):
        await (await start_task(queue, 90, "c", admitted))
    tasks.append(await start_task(queue, 1, "d", admitted))
    assert admitted == [("a", 90), ("d", 1)]
    await stop_tasks(*tasks)
