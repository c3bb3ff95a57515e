"""One llama-server process, on a private socket, that cannot outlive the receiver."""

import contextlib
import os
import re
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from epaup.errors import RefusedError, UnavailableError
from epaup_rx.engines.upstream import Upstream

# The shell waits on a pipe from us, which closes however we end. It gives up its own output,
# so that the end of the log means the end of the server.
_GUARD = 'folder=$1; shift; "$@" & exec >&- 2>&-; read _; kill -9 $!; wait; rm -r "$folder"'
# The cache of prompts in RAM is shared between adapters, and would answer with the wrong one.
_FLAGS = ("--cache-ram", "0", "--offline")
_START_SECONDS = 600.0


class Server:
    """It serves the adapters that it was started with; a request picks one by its index."""

    def __init__(self, program: str, model: Path, adapters: Sequence[Path]) -> None:
        folder = Path(tempfile.mkdtemp(prefix="epaup-"))
        socket = self._socket = folder / "llama.sock"
        command = [program, "--model", str(model), "--host", str(socket), *_FLAGS]
        # By links, since --lora cuts a path at commas.
        links = [folder / f"{index}.gguf" for index in range(len(adapters))]
        for link, adapter in zip(links, adapters, strict=True):
            link.symlink_to(adapter.absolute())
        self.upstream = Upstream("llama-server", "http://localhost", None, socket)
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "sh", folder, *command, "--lora", ",".join(map(str, links))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env={key: value for key, value in os.environ.items() if key != "LLAMA_API_KEY"},
            start_new_session=True,
        )
        self._log: deque[bytes] = deque(maxlen=256)
        self._reader = threading.Thread(target=self._watch, name="llama-server", daemon=True)
        self._stopping = threading.Lock()
        self._reader.start()

    @property
    def running(self) -> bool:
        return self._reader.is_alive()

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.running and time.monotonic() < deadline:
            with contextlib.suppress(UnavailableError):
                if self._socket.exists() and self.upstream.call("/health", timeout=5).is_success:
                    return
            time.sleep(0.01)
        lines = b"".join(self._log).decode(errors="replace").splitlines()
        errors = [line for line in lines if re.search("error|failed", line, re.I)]
        problem = f"llama-server did not start: {' | '.join(errors[:3] or lines[-3:]):.600}"
        if any("failed to apply lora adapter" in line for line in errors) and not any(
            "allocate" in line for line in errors
        ):
            raise RefusedError(problem, "check that the adapter was trained on this model")
        raise UnavailableError(problem, "check the model, the free memory and any LLAMA_ARG_*")

    def stop(self) -> None:
        """Returns at once, from any thread; `join` waits."""
        pipe = self._process.stdin
        with self._stopping:
            if pipe and not pipe.closed:
                # A line as well, in case a forked child of ours holds the pipe open.
                with contextlib.suppress(BrokenPipeError), pipe:
                    pipe.write(b"\n")

    def join(self) -> None:
        self._reader.join()

    def _watch(self) -> None:
        assert self._process.stdout
        with self._process.stdout as log:
            self._log.extend(iter(lambda: log.read(4096), b""))
        self.stop()
        self._process.wait()
