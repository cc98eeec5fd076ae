"""Threads, event loops and cancellation: the primitives that the layers above share."""
