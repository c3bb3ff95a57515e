"""One llama-server process, on a private socket, that cannot outlive the receiver."""

import contextlib
import os
import re
import subprocess
import tempfile
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from epaup.errors import EpaupError, RefusedError, UnavailableError
from epaup.system.retry import retry
from epaup_rx.engines.upstream import Upstream

# The shell waits on a pipe from us, which closes however we end. It gives up its own output,
# so that the end of the log means the end of the server.
_GUARD = 'folder=$1; shift; "$@" & exec >&- 2>&-; read _; kill -9 $!; wait; rm -r "$folder"'
# The cache of prompts in RAM is shared between adapters, and would answer with the wrong one.
_FLAGS = ("--cache-ram", "0", "--offline")
# Left to fit the free memory, a server that starts beside its predecessor keeps layers on the CPU.
_DEFAULTS = {"LLAMA_ARG_FIT": "off"}
_START_SECONDS = 600.0
_STOP_SECONDS = 30.0
_OUT_OF_MEMORY = re.compile("alloc|memory", re.I)


class Server:
    """It serves the adapters that it was started with; a request picks one by its index."""

    def __init__(self, program: str, model: Path, adapters: Sequence[Path]) -> None:
        self.adapters = list(adapters)
        folder = Path(tempfile.mkdtemp(prefix="epaup-"))
        socket = folder / "llama.sock"
        command = [program, "--model", str(model), "--host", str(socket), *_FLAGS]
        # By links, since --lora cuts a path at commas.
        links = [folder / f"{index}.gguf" for index in range(len(adapters))]
        for link, adapter in zip(links, adapters, strict=True):
            link.symlink_to(adapter.absolute())
        if links:
            command += ["--lora", ",".join(map(str, links))]
        environment = {**_DEFAULTS, **os.environ}
        environment.pop("LLAMA_API_KEY", None)
        self.upstream = Upstream("llama-server", "http://localhost", None, socket)
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "sh", folder, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env=environment,
            start_new_session=True,
        )
        self._log: deque[bytes] = deque(maxlen=256)
        self._reader = threading.Thread(target=self._watch, name="llama-server", daemon=True)
        self._stopping = threading.Lock()
        self._reader.start()

    @property
    def running(self) -> bool:
        return self._reader.is_alive()

    def choice(self, adapter: Path | None) -> list[dict[str, int]]:
        """A request's `lora` for one adapter, or for none. An empty list would apply them all."""
        if adapter is None:
            return [{"id": 0, "scale": 0}] if self.adapters else []
        return [{"id": self.adapters.index(adapter), "scale": 1}]

    def wait_until_ready(self) -> None:
        retry(self._check_health, _START_SECONDS, longest_pause=0.05)
        if not self.running:
            raise self._why_it_ended()

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Wait until it is ready. It is stopped if that fails, or if the block does."""
        try:
            self.wait_until_ready()
            yield
        except BaseException:
            self.stop()
            self.join()
            raise

    def stop(self) -> None:
        """Returns at once, from any thread; `join` waits."""
        pipe = self._process.stdin
        with self._stopping:
            if pipe and not pipe.closed:
                # A line as well, in case a forked child of ours holds the pipe open.
                with contextlib.suppress(BrokenPipeError), pipe:
                    pipe.write(b"\n")

    def join(self) -> None:
        self._reader.join(_STOP_SECONDS)

    def _check_health(self) -> None:
        """Raises UnavailableError for as long as it is starting."""
        if self.running and not self.upstream.call("/health", timeout=5).is_success:
            raise UnavailableError("llama-server does not become healthy", "check any LLAMA_ARG_*")

    def _why_it_ended(self) -> EpaupError:
        lines = b"".join(self._log).decode(errors="replace").splitlines()
        errors = [line for line in lines if re.search("error|failed", line, re.I)]
        problem = f"llama-server did not start: {' | '.join(errors[:3] or lines[-3:]):.600}"
        said = "\n".join(errors)
        if _OUT_OF_MEMORY.search(said):
            return UnavailableError(
                problem, "leave room for two servers, as with a smaller LLAMA_ARG_CTX_SIZE"
            )
        # The others were loaded by its predecessor, so the fault is the new adapter's.
        if "failed to apply lora adapter" in said and "failed to open" not in said:
            return RefusedError(problem, "check that the adapter was trained on this model")
        return UnavailableError(problem, "check the model, the free memory and any LLAMA_ARG_*")

    def _watch(self) -> None:
        assert self._process.stdout
        with self._process.stdout as log:
            self._log.extend(iter(lambda: log.read(4096), b""))
        self.stop()
        self._process.wait()
