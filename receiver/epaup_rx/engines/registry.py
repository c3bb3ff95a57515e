"""From `--engine KIND=WHERE` to an engine."""

from pathlib import Path, PurePosixPath
from typing import Any

from epaup.errors import InputError, require_extra
from epaup.transport.inference.client import check_api_key, check_server_url
from epaup_rx.engines.protocol import Engine
from epaup_rx.engines.sglang import Sglang
from epaup_rx.engines.upstream import Upstream
from epaup_rx.engines.vllm import Vllm

SERVERS = {server.kind: server for server in (Vllm, Sglang)}

_KEY_VARIABLE = "EPAUP_ENGINE_API_KEY"


def open_engine(
    spec: str,
    *,
    store: Path,
    api_key: str | None = None,
    path_map: str | None = None,
    allow_base_mismatch: bool = False,
) -> Engine[Any]:
    """A server need not be running yet. `path_map` is "OURS=THEIRS", for a store it mounts."""
    kind, _, where = spec.partition("=")
    if kind == "llama.cpp" and where:
        require_extra("gguf", "the llama.cpp engine")
        from epaup_rx.engines.llamacpp.engine import LlamaCpp

        return LlamaCpp(Path(where).expanduser(), allow_base_mismatch)
    if kind not in SERVERS or not where:
        forms = ", ".join(f"{kind}=URL" for kind in SERVERS)
        raise InputError(f"{spec!r} names no engine", f"give {forms} or llama.cpp=BASE.gguf")
    url = check_server_url(where, "the engine", _KEY_VARIABLE)
    server = Upstream(f"{kind} at {url}", url, check_api_key(api_key, _KEY_VARIABLE))
    folder = store.resolve() / "engine"
    return SERVERS[kind](server, folder, _seen_as(folder, path_map), allow_base_mismatch)


def _seen_as(folder: Path, path_map: str | None) -> PurePosixPath:
    if not path_map:
        return PurePosixPath(folder)
    ours, _, theirs = path_map.partition("=")
    local = Path(ours).expanduser().resolve()
    if not ours or not theirs.startswith("/") or not folder.is_relative_to(local):
        raise InputError(
            f"the path map {path_map!r} does not say where the engine sees {folder.parent}",
            f"write it as {folder.parent}=/its/path/in/the/engine",
        )
    return PurePosixPath(theirs, folder.relative_to(local))
