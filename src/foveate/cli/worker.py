"""`foveate worker`, which executes runs from a Temporal task queue."""

import asyncio
import signal
from typing import Annotated

import typer

from foveate.cli.options import load_agent
from foveate.cli.output import print_diagnostic


def run_worker(
    agent: Annotated[
        str, typer.Argument(metavar="MODULE:AGENT", help="The agent, such as app:agent.")
    ],
    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="The Temporal server. Defaults to TEMPORAL_ADDRESS, then to localhost:7233.",
        ),
    ] = None,
    task_queue: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The task queue. Defaults to foveate.<agent name>."),
    ] = None,
    concurrency: Annotated[
        int, typer.Option(min=1, help="The maximum number of concurrent runs.")
    ] = 20,
    grace_seconds: Annotated[
        float, typer.Option(min=0, help="How long runs may continue after SIGINT or SIGTERM.")
    ] = 10,
) -> None:
    """Execute runs from a Temporal task queue. Runs are stored in the agent's database."""
    # This import is first, because its error names the extra that is missing.
    from foveate.temporal import make_worker

    # isort: split
    from temporalio.client import Client
    from temporalio.envconfig import ClientConfig

    loaded_agent = load_agent(agent)
    settings = ClientConfig.load_client_connect_config()
    settings["target_host"] = address or settings.get("target_host") or "localhost:7233"

    async def poll_until_stopped() -> None:
        async with loaded_agent:
            try:
                client = await Client.connect(**settings)
            except RuntimeError:
                raise ConnectionError(
                    "Temporal cannot be reached. Check --address and the TEMPORAL_ variables."
                ) from None
            stop_requested, loop = asyncio.Event(), asyncio.get_running_loop()
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(
                    signal_number, lambda *_: loop.call_soon_threadsafe(stop_requested.set)
                )
            async with make_worker(
                client,
                loaded_agent,
                task_queue=task_queue,
                concurrency=concurrency,
                grace_seconds=grace_seconds,
            ) as worker:
                print_diagnostic(f"Polling the task queue {worker.task_queue}.")
                await stop_requested.wait()

    asyncio.run(poll_until_stopped())
