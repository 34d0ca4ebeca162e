"""Tunes Python's garbage collector for a process that runs the engine."""

import gc


def collect_seldom() -> None:
    """Call once all is loaded. A full collection would otherwise walk every imported object in the middle of a step."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
