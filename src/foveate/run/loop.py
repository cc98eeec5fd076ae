"""The default loop, which every way of starting or continuing a run enters."""

from foveate.run.handle import Run


async def default_loop(run: Run) -> None:
    """Alternate between tools and the model. Either step raises to pause or end the run.

    Tools come first because a resumed run may have open calls.
    """
    while not run.answered:
        await run.call_tools()
        await run.ask_model()
