"""An adapter's chat template is a program, so it runs in a process with limits.

Jinja's sandbox keeps a template from reaching Python, but not from looping or filling memory.
That process runs this file by its path, since importing the package would load torch.
"""

import contextlib
import json
import resource
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from epaup.errors import InputError, RefusedError, UnavailableError
from epaup.system.threads import Workers

CPU_SECONDS, MEMORY_BYTES, CHARACTERS = 2, 1 << 30, 32 << 20
"""For one rendering."""
_REPLY = "epaup-reply "


class Renderer:
    """Call `render` on `thread`, so that no answer under way waits for a template."""

    def __init__(self) -> None:
        self.thread = Workers(1, "epaup-template")
        self._process: subprocess.Popen[bytes] | None = None

    def render(
        self, template: str, messages: list[dict[str, Any]], variables: dict[str, Any]
    ) -> str:
        """Raises InputError if the template fails, and RefusedError if it passes a limit."""
        match self._exchange([template, messages, variables]):
            case {"text": str(text)}:
                return text
            case {"error": str(error)}:
                raise InputError(f"the chat template refuses these messages: {error}")
        raise RefusedError(
            f"the adapter's chat template needs more than {CPU_SECONDS} s, "
            f"{MEMORY_BYTES >> 20:,} MiB or {CHARACTERS:,} characters",
            "mend the template, or publish without it",
        )

    def close(self) -> None:
        self.thread.shutdown(cancel_futures=True)
        self._stop()

    def _exchange(self, job: list[Any]) -> Any:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(job).encode() + b"\n")
            process.stdin.flush()
        # Whatever else is printed there, as by a library's start-up, must not pass for a reply.
        for line in process.stdout:
            if line.startswith(_REPLY.encode()) and line.endswith(b"\n"):
                return json.loads(line[len(_REPLY) :])
        status = process.wait()
        if status == -signal.SIGPROF:
            return {}
        raise UnavailableError(
            f"the process that renders chat templates ended with status {status}",
            "try again; the receiver's log may say why",
        )

    def _stop(self) -> None:
        if self._process:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process = None


def _serve() -> None:
    """A line of JSON out for each line in, until the receiver ends."""
    from transformers.utils.chat_template_utils import render_jinja_template

    with contextlib.suppress(ValueError, OSError):  # It is lower already, or this is macOS.
        imported = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (imported + MEMORY_BYTES,) * 2)
    # The signal ends the process even inside one long operation, which an exception could not.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            template, messages, variables = json.loads(line)
            text = render_jinja_template([messages], chat_template=template, **variables)[0][0]
            reply = json.dumps({"text": text} if len(text) <= CHARACTERS else {})
        except MemoryError:
            reply = "{}"
        except Exception as error:  # A template may fail in any way that Python can.
            reply = json.dumps({"error": f"{error!s:.300}"})
        print(f"\n{_REPLY}{reply}", flush=True)


if __name__ == "__main__":
    _serve()
