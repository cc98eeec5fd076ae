"""Limits event loop stalls while runs are executing."""

import asyncio
import gc
import threading

_thread_state = threading.local()


async def yield_to_other_runs(*, always: bool = False) -> None:
    """Call before CPU-bound work, so that only one run does such work in each loop iteration.

    Runs that share a commit all wake in the same iteration, and would otherwise stall the loop
    for the sum of their work.
    """
    loop = asyncio.get_running_loop()
    task_id = id(asyncio.current_task(loop))
    if getattr(_thread_state, "loop", None) is not loop:
        _thread_state.loop, _thread_state.lock = loop, asyncio.Lock()
    elif _thread_state.last_task_id == task_id and not always:
        return  # No other task has called this function since this task last did.
    _thread_state.last_task_id = task_id
    async with _thread_state.lock:
        await asyncio.sleep(0)


def run_first_gc() -> None:
    """Run Python's first full garbage collection now, instead of in the middle of a run.

    Importing foveate brings it close to its threshold. The heap is still small at that point, so
    the collection takes about 20 ms.
    """
    if gc.isenabled() and not gc.get_stats()[-1]["collections"]:
        gc.collect()
