"""The `lendstream` command."""

import importlib
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence

from cyclopts import App, Parameter

from lendstream.cli import commands


def build_app(wanted: str | None = None) -> App:
    """Every module of `commands` gives its `run` function as the command of that name."""
    app = App(
        name="lendstream",
        help="Real-time credit and drop-off scoring for online lenders.",
        default_parameter=Parameter(negative=()),
        result_action="return_value",
    )
    modules = {
        module.name.rstrip("_").replace("_", "-"): module.name for module in pkgutil.iter_modules(commands.__path__)
    }
    for name in [wanted] if wanted in modules else modules:
        app.command(importlib.import_module(f"{commands.__name__}.{modules[name]}").run, name=name)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    # Unwind as on Ctrl-C, so that half-written output is removed and child processes are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        build_app(arguments[0] if arguments else None)(arguments)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except ModuleNotFoundError as error:
        sys.exit(f'error: this command needs {error.name}. In the Lendstream checkout, run: pip install ".[all]"')
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except Exception as error:
        from lendstream.errors import UserError

        if not isinstance(error, UserError):
            raise
        sys.exit(f"error: {error}")
