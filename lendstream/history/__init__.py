"""Reads, writes and imports event logs, and derives their labels."""

import signal
import threading

import polars  # noqa: F401

# Importing Polars installs its own Ctrl-C handler, which can raise twice and so cut short the removal of half-written
# output. This puts the program's own handler back.
if threading.current_thread() is threading.main_thread() and (_handler := signal.getsignal(signal.SIGINT)) is not None:
    signal.signal(signal.SIGINT, _handler)
