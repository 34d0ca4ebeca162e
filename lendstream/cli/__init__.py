"""The `lendstream` command."""

import importlib
import keyword
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from cyclopts import App, Group, Parameter

# The commands by task, in the order of `--help`.
TASKS = {
    "Try it": ("demo", "simulate", "broker"),
    "Prepare data and train": ("import", "features", "search", "train"),
    "Test a model or a policy": ("replay", "backtest", "compare", "lift"),
    "Run the services": (
        "up",
        "check",
        "topics",
        "acls",
        "worker",
        "ingest",
        "gateway",
        "dispatch",
        "record",
        "monitor",
    ),
    "Change what serves": ("promote", "shadow", "rollback", "pause", "resume"),
    "Look into the streams": ("schema", "tail", "lag", "resubmit"),
    "Audit and privacy": ("explain", "verify", "export", "erase"),
}


def build_app(wanted: str | None = None) -> App:
    """Each command is the `run` function of its module in `commands`. With `wanted`, only that one is loaded."""
    app = App(
        name="lendstream",
        help="Real-time credit and drop-off scoring for online lenders.",
        default_parameter=Parameter(negative=()),
        result_action="return_value",
    )
    is_known = any(wanted in names for names in TASKS.values())
    for order, (task, names) in enumerate(TASKS.items()):
        group = Group(task, sort_key=order)
        for position, name in enumerate(names):
            if name == wanted or not is_known:
                module = importlib.import_module(f"{__name__}.commands.{name}{'_' if keyword.iskeyword(name) else ''}")
                app.command(module.run, name=name, group=group, sort_key=position)
    app["--help"].group = app["--version"].group = Group("Options", sort_key=len(TASKS))
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    # Unwind as on Ctrl-C, so that half-written output is removed and child processes are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A shell starts a background job with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # A one-shot command reports Kafka's failures itself, in one line. Long-running ones set up logging.
    logging.getLogger("aiokafka").addHandler(logging.NullHandler())
    try:
        build_app(arguments[0] if arguments else None)(arguments)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except ModuleNotFoundError as error:
        sys.exit(f'error: this command needs {error.name}. In the Lendstream checkout, run: pip install ".[all]"')
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Exception as error:
        from lendstream.errors import UserError

        if not isinstance(error, UserError):
            raise
        _fail(str(error))


def _fail(message: str) -> NoReturn:
    """Exits with one line. If the log is JSON, so is that line."""
    from lendstream.logs import logs_json

    if logs_json():
        logging.getLogger("lendstream").error("%s", message)
        sys.exit(1)
    sys.exit(f"error: {message}")
