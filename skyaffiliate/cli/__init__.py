"""The command line. It loads the scientific libraries only once there is work to do."""

import gc
import shlex
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from .parser import build_parser
from .terminal import print_line
lazy from ..exceptions import SkySubtractionError

__all__ = ["main", "program"]


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print_line(f"skyaffiliate: warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    argv = sys.argv[1:] if argv is None else argv
    args = build_parser().parse_args(argv)
    args.command_line = shlex.join(map(str, argv[1:]))
    if threading.current_thread() is threading.main_thread():
        # A batch system ends a job with SIGTERM. Exiting in order removes unfinished files.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return int(import_module(f".{args.command}", __name__).run_command(args))
    except SkySubtractionError as error:
        print_line(f"skyaffiliate: error: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print_line(
            "skyaffiliate: error: there is not enough memory for this input.", file=sys.stderr
        )
        return 1
    except KeyboardInterrupt:
        print_line("skyaffiliate: interrupted", file=sys.stderr)
        return 130


def program() -> int:
    """Run as a process of its own."""
    # The libraries make many objects as they load, which the collector would scan often.
    gc.set_threshold(100_000)
    code = main()
    gc.freeze()  # and once more at the exit
    return code
