"""The deterministic core that the worker and the in-process replay both run. Start reading at `engine.py`."""
