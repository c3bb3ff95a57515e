"""Running a command line: shared options, errors as exit codes, and a daemon's log."""

import atexit
import contextlib
import gc
import io
import json
import logging
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from epaup.cli.terminal import printable
from epaup.errors import EpaupError, InputError, explain
from epaup.secrecy import hide_secrets
from epaup.system.home import given_path

F = TypeVar("F", bound=Callable[..., Any])
Jobs = Mapping[str, Sequence[click.Command]]

_USUAL_THRESHOLDS = gc.get_threshold()
_INTERRUPTED = 130


class _GivenPath(click.Path):
    def convert(self, value: Any, *context: Any) -> Any:
        return given_path(value)


PATH = _GivenPath()


def setting(flag: str, **details: Any) -> Callable[[F], F]:
    """An option that also has a variable: by default, --max-loaded has EPAUP_MAX_LOADED."""
    variable = "EPAUP_" + flag.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return click.option(flag, **{"envvar": variable, "show_envvar": True, **details})


def _refuse_visible_password(
    ctx: click.Context, option: click.Parameter, url: str | None
) -> str | None:
    was_typed = (
        ctx.get_parameter_source(option.name or "") is click.core.ParameterSource.COMMANDLINE
    )
    if url and "://" in url and "@" in url and was_typed:
        raise InputError(
            f"{option.opts[0]} holds a password, which every account can read with ps",
            f"put the URL in {option.envvar} instead",
        )
    return url


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
invite_option = setting(
    "--invite",
    type=Path,  # It may be the invite itself.
    envvar="EPAUP_INVITE_FILE",
    metavar="FILE",
    help="A file with the string from `epaup-tx invite`. EPAUP_INVITE may hold the string.",
)
mirror_option = setting(
    "--mirror",
    metavar="URL",
    callback=_refuse_visible_password,
    help="An HTTP cache or CDN to read blobs from. It is not trusted, and never sees the token.",
)
from_option = click.option(
    "--from",
    "from_",
    envvar="EPAUP_FROM",
    show_envvar=True,
    metavar="EXPORT",
    callback=_refuse_visible_password,
    help="Read what `epaup-tx export` wrote, with no transmitter: a folder, https://… or s3://….",
)
log_json_option = setting("--log-json", is_flag=True, help="Log one JSON object a line.")


class _Verbs(click.Group):
    """A command whose help lists its verbs by job, in the order given."""

    def __init__(self, summary: str, jobs: Jobs) -> None:
        super().__init__(commands=[verb for verbs in jobs.values() for verb in verbs], help=summary)
        self._jobs = jobs

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for job, verbs in self._jobs.items():
            rows = [(f"{verb.name:{width}}", verb.get_short_help_str(120)) for verb in verbs]
            with formatter.section(job):
                formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # click's own code for it is 1, which scripts take for a failure.
            ctx.exit(_INTERRUPTED)


def run(summary: str, jobs: Jobs) -> None:
    """Run a command line, turning our errors into a message and an exit code."""
    sys.stderr = _Discreet(
        sys.stderr.buffer, sys.stderr.encoding, "backslashreplace", line_buffering=True
    )
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Our own errors repeat what its log says.
    # By default numpy's idle threads spin for a tenth of a second once it is imported.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that `finally` blocks run.
    gc.set_threshold(200_000)  # Imports make many objects, and no garbage.
    _keep_freed_memory()
    program = click.version_option(package_name="epaup")(_Verbs(summary, jobs))
    exit_code = 1

    @atexit.register  # After any handlers that the verb registers, since they run in reverse.
    def leave() -> None:
        """Exit at once: unloading numpy and gRPC adds a third to a short verb's time."""
        with contextlib.suppress(OSError):  # A closed pipe was reported already.
            _flush()
        os._exit(exit_code)

    exit_code = _exit_code_of(program)
    sys.exit(exit_code)


def _keep_freed_memory() -> None:
    """glibc keeps twice the largest block that has been freed, and gives the rest back at once.

    With less than this, every message of a blob is copied into new pages, which doubles its cost.
    """
    bytes(8 << 20)


def _exit_code_of(program: click.Command) -> int:
    try:
        try:
            program.main(
                help_option_names=["-h", "--help"], show_default=True, max_content_width=110
            )
        except SystemExit as exit:
            _flush()
            return int(exit.code or 0)
    except BrokenPipeError:
        return 1
    except (EpaupError, OSError) as failure:
        error = explain(failure)
        print(f"error: {printable(error.message)}", file=sys.stderr)
        if error.hint:
            print(f"  {printable(error.hint)}", file=sys.stderr)
        return error.exit_code


def _flush() -> None:
    for stream in filter(None, [sys.stderr, sys.stdout]):
        stream.flush()


def collect_garbage_as_usual() -> None:
    """Undo the start-up setting, in a command that runs long."""
    gc.set_threshold(*_USUAL_THRESHOLDS)


def become_daemon(as_json: bool = False) -> None:
    """Set up our own process for a long life: its log, garbage collection and sockets."""
    collect_garbage_as_usual()
    _allow_many_sockets()
    handler = logging.StreamHandler()
    handler.setFormatter(
        _JsonLine() if as_json else _TextLine("%(asctime)s %(levelname)s %(message)s")
    )
    logger = logging.getLogger("epaup")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def _allow_many_sockets() -> None:
    """Each receiver or HTTP client takes one, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 10240):  # macOS refuses its own "unlimited".
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return


def wait_for_stop() -> None:
    """Sleep until SIGTERM or Ctrl-C."""
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            time.sleep(0.2)  # `signal.pause` would sleep on if another thread took the signal.


class _Discreet(io.TextIOWrapper):
    """Standard error, on which click, other libraries and tracebacks repeat arguments too."""

    def write(self, text: str) -> int:
        super().write(hide_secrets(text))
        return len(text)


class _TextLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record).replace("\n  ", "; "))


class _JsonLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        event = {"time": record.created, "level": record.levelname.lower(), "logger": record.name}
        trace = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps({**event, "message": record.getMessage(), **trace})
