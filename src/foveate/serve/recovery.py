"""Resumes the runs that a stopped or crashed server left unfinished."""

import asyncio
import logging
import random
import time

from foveate.core.errors import FoveateError, RunBusyError, StoreError
from foveate.serve.jobs import JobManager
from foveate.store import RunInfo

logger = logging.getLogger("foveate")

_POLL_SECONDS = 2.0
_MAX_CONCURRENT_RUNS = 50
_FAILURE_DELAY_SECONDS = 30.0

_RunKey = tuple[str | None, str]


class RunRecovery:
    """Polls the store for an agent's abandoned runs. Leases decide which server gets each one."""

    def __init__(self, jobs: JobManager) -> None:
        self._jobs, self._agent = jobs, jobs.agent
        self._tasks: dict[_RunKey, asyncio.Task[None]] = {}
        self._retry_times: dict[_RunKey, float] = {}

    async def poll_until_cancelled(self) -> None:
        """Resume abandoned runs. Cancellation leaves the runs that have started to `jobs`."""
        try:
            while not self._jobs.is_draining:
                try:
                    await self._resume_abandoned_runs()
                except StoreError:
                    logger.debug("The store is unavailable, so no run was resumed.")
                except Exception:
                    logger.exception("Listing the abandoned runs failed.")
                await asyncio.sleep(_POLL_SECONDS * random.uniform(0.5, 1.5))
        finally:
            for task in self._tasks.values():
                task.cancel()

    async def _resume_abandoned_runs(self) -> None:
        now = time.monotonic()
        self._tasks = {key: task for key, task in self._tasks.items() if not task.done()}
        self._retry_times = {key: at for key, at in self._retry_times.items() if at > now}
        runs = await self._agent.store.list_runs(
            all_tenants=True,
            agent=self._agent.name,
            abandoned=True,
            queued=False,
            # The runs that cannot be resumed must not hide the others.
            limit=_MAX_CONCURRENT_RUNS + len(self._retry_times),
        )
        for run in reversed(runs):
            key = (run.tenant_id, run.run_id)
            is_skipped = key in self._tasks or key in self._retry_times
            if not is_skipped and len(self._tasks) < _MAX_CONCURRENT_RUNS:
                self._tasks[key] = asyncio.create_task(self._resume_run(run))

    async def _resume_run(self, run: RunInfo) -> None:
        try:
            stream = self._agent.resume_stream(run.run_id, tenant_id=run.tenant_id)
            await (await self._jobs.start_job(stream)).wait_for_result()
        except (RunBusyError, StoreError):
            pass  # Another server has the run, or a later poll lists it again.
        except FoveateError as error:
            if not self._jobs.is_draining:
                logger.warning("The abandoned run %r failed to resume: %s", run.run_id, error)
            retry_time = time.monotonic() + _FAILURE_DELAY_SECONDS
            self._retry_times[run.tenant_id, run.run_id] = retry_time
