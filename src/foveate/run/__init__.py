"""The run lifecycle. `loop.py` is the loop, and `context.py` connects its collaborators."""
