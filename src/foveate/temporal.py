"""A worker pool on Temporal, which decides only which worker calls `resume` and when to retry.

Temporal receives a run id, a tenant id and the final status. Everything else is in the journal.
"""

import asyncio
import random
from contextlib import suppress
from datetime import timedelta
from typing import Any
from urllib.parse import quote

from foveate.agent import Agent
from foveate.core.errors import ProviderError, RunBusyError, RunNotFoundError
from foveate.core.messages import RunStatus
from foveate.core.optional_imports import require_extra

with require_extra("temporal", "A Temporal worker"):
    from temporalio import activity, workflow
    from temporalio.client import Client, WorkflowHandle
    from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy
    from temporalio.exceptions import ApplicationError
    from temporalio.worker import Worker

__all__ = ["enqueue", "make_worker"]


@workflow.defn(name="foveate.run", sandboxed=False)
class _RunWorkflow:
    @workflow.run
    async def run(self, run_id: str, tenant_id: str | None) -> str:
        status = await workflow.execute_activity(
            "foveate.resume",
            args=[run_id, tenant_id],
            start_to_close_timeout=timedelta(days=30),
            heartbeat_timeout=timedelta(seconds=10),
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=30)),
        )
        return str(status)


async def enqueue(
    client: Client,
    agent: Agent,
    run_id: str,
    *,
    tenant_id: str | None = None,
    task_queue: str | None = None,
) -> WorkflowHandle[Any, str]:
    """Start a workflow in which a worker resumes a run. The call is idempotent.

    Args:
        client: A connected Temporal client.
        agent: The agent whose store contains the run.
        run_id: The run to resume, for example from `Agent.create_run`.
        tenant_id: The tenant that owns the run.
        task_queue: The Temporal task queue. The default is `foveate.<agent name>`.

    Returns:
        A workflow handle whose result is the run's status once the run pauses or ends.

    Raises:
        RunNotFoundError: The tenant has no such run.
        ValueError: `agent` has an in-memory store.
    """
    queue = _resolve_task_queue(agent, task_queue)
    await agent.store.get_run(run_id, tenant_id=tenant_id)
    return await client.start_workflow(
        _RunWorkflow.run,
        args=[run_id, tenant_id],
        id="/".join(quote(part, safe="") for part in (queue, tenant_id or "", run_id)),
        task_queue=queue,
        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
    )


def make_worker(
    client: Client,
    agent: Agent,
    *,
    task_queue: str | None = None,
    concurrency: int = 20,
    grace_seconds: float = 10,
) -> Worker:
    """Build a Temporal worker that executes enqueued runs.

    Args:
        client: A connected Temporal client.
        agent: The agent that executes the runs.
        task_queue: The Temporal task queue. The default is `foveate.<agent name>`.
        concurrency: The maximum number of runs that execute at once.
        grace_seconds: How long runs may continue after shutdown begins. The remaining runs are
            then suspended, and another worker resumes them.

    Returns:
        The worker, not yet started. Use it with `async with`, or await its `run()`.

    Raises:
        ValueError: `agent` has an in-memory store.
    """

    @activity.defn(name="foveate.resume")
    async def resume(run_id: str, tenant_id: str | None) -> str:
        return (await _resume_with_heartbeats(agent, run_id, tenant_id, grace_seconds)).value

    return Worker(
        client,
        task_queue=_resolve_task_queue(agent, task_queue),
        workflows=[_RunWorkflow],
        activities=[resume],
        max_concurrent_activities=concurrency,
        graceful_shutdown_timeout=timedelta(seconds=grace_seconds),
        # A workflow has two steps, so caching would only pin it to a worker that may crash.
        max_cached_workflows=0,
    )


async def _resume_with_heartbeats(
    agent: Agent, run_id: str, tenant_id: str | None, grace_seconds: float
) -> RunStatus:
    stream = agent.resume_stream(run_id, tenant_id=tenant_id)
    task = asyncio.create_task(stream.drain())

    async def suspend_at_shutdown() -> None:
        await activity.wait_for_worker_shutdown()
        await stream.suspend(grace_seconds)

    shutdown_task = asyncio.create_task(suspend_at_shutdown())
    while not task.done():
        activity.heartbeat()
        # Temporal also cancels an activity after a missed heartbeat. That is ignored, because the
        # lease determines which worker owns the run.
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task], timeout=1)
    shutdown_task.cancel()
    if (error := task.exception()) is None:
        return task.result().status
    # After a transient provider error the status is `error`, but the next attempt resumes the run.
    if not (isinstance(error, ProviderError) and error.is_transient):
        with suppress(Exception):  # If the run's status cannot be read, the activity is retried.
            run = await agent.store.get_run(run_id, tenant_id=tenant_id)
            if run.status is not RunStatus.RUNNING:
                return run.status
    retry_after = error.retry_after if isinstance(error, RunBusyError | ProviderError) else None
    # Temporal receives only the error's type, since its message may quote a user, tool or model.
    raise ApplicationError(
        "This worker could not execute the run.",
        type=type(error).__name__,
        non_retryable=isinstance(error, RunNotFoundError),
        next_retry_delay=timedelta(seconds=retry_after + random.uniform(0.1, 1))
        if retry_after
        else None,
    )


def _resolve_task_queue(agent: Agent, task_queue: str | None) -> str:
    if not agent.store.durable:
        raise ValueError(
            "Temporal workers share runs through a database, but the agent's store is in memory. "
            "Pass database_url to Agent."
        )
    return task_queue or f"foveate.{agent.name}"
