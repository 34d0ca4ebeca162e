"""Starts a program that never outlives this one."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

# Kills the child's process group when our end of its standard input closes, even if we die by SIGKILL.
_DIE_WITH_PARENT = 'exec 3<&0; { read -r _ <&3; kill -KILL 0; } & exec "$@" </dev/null 3<&-'


@contextmanager
def child_process(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """The child has its own session, so Ctrl-C does not reach it. Leaving the block kills what is left of it."""
    wrapped = ["sh", "-c", _DIE_WITH_PARENT, "sh", *command]
    with subprocess.Popen(wrapped, stdin=subprocess.PIPE, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
