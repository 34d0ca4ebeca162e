"""Runs `lendstream` commands in this process, which spares each one its imports."""

import signal

import pytest


@pytest.fixture
def lendstream(capsys):
    """`lendstream("train", path, ...)` returns standard output. A user's mistake raises SystemExit with its message."""
    from lendstream.cli import main

    def run(*arguments):
        capsys.readouterr()
        handler = signal.getsignal(signal.SIGTERM)
        try:
            main(list(map(str, arguments)))
        finally:
            signal.signal(signal.SIGTERM, handler)
        return capsys.readouterr().out

    return run
