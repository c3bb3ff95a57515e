import contextlib
import gc
import logging
import os
from pathlib import Path

from click import FloatRange, command

from epaup.cli.command import (
    PATH,
    become_daemon,
    invite_option,
    log_json_option,
    mirror_option,
    setting,
    wait_for_stop,
)
from epaup_rx.defaults import GRACE_SECONDS, MAX_LOADED

log = logging.getLogger("epaup.receiver")

store_option = setting(
    "--store", type=PATH, metavar="DIR", help="Where releases are kept. Default: in the home."
)


@command(short_help="Follow adapters and keep them live.")
@store_option
@setting(
    "--follow",
    multiple=True,
    metavar="PATTERN",
    help="A name, or a prefix and '*'. Repeatable. Default: all.",
)
@setting("--model", metavar="M", help="A base model to run here: a Hub id or folder.")
@setting("--device", metavar="D", help="Where --model runs: cpu, cuda or cuda:N.")
@setting("--engine", metavar="KIND=WHERE", help="vllm=URL, sglang=URL or llama.cpp=BASE.gguf.")
@setting("--engine-path-map", metavar="HERE=THERE", help="Where the engine sees the store.")
@setting(
    "--listen",
    envvar="EPAUP_RX_LISTEN",
    metavar="HOST:PORT",
    help="Serve the OpenAI API, health and metrics.",
)
@setting("--allow-base-mismatch", is_flag=True, help="Run adapters of another base.")
@setting(
    "--max-loaded", default=MAX_LOADED, metavar="N", help="The most releases in the engine at once."
)
@setting(
    "--grace",
    type=FloatRange(0),
    metavar="SECONDS",
    help=f"How long a replaced version stays loaded. Default: {GRACE_SECONDS} with --engine.",
)
@setting("--label", metavar="TEXT", help="What status calls it. Default: the host's name.")
@invite_option
@mirror_option
@log_json_option
def serve(
    store: Path | None,
    follow: tuple[str, ...],
    model: str | None,
    device: str | None,
    engine: str | None,
    engine_path_map: str | None,
    listen: str | None,
    allow_base_mismatch: bool,
    max_loaded: int,
    grace: float | None,
    label: str | None,
    invite: Path | None,
    mirror: str | None,
    log_json: bool,
) -> None:
    """Follow adapters and keep them live: in a model, in an engine, or as folders.

    EPAUP_API_KEY guards --listen, and EPAUP_ENGINE_API_KEY is sent to the engine.
    """
    from epaup.system.home import find_home, make_home
    from epaup_rx.beside import daemon_store
    from epaup_rx.receiver import Receiver

    become_daemon(log_json)
    api_key = os.environ.get("EPAUP_API_KEY")
    if listen:
        from epaup_rx.front.app import bind_front, serve_front

        bind_front(listen, api_key).close()  # Fails now, not after a model has loaded.
    if store is None:
        make_home(find_home())
    with contextlib.ExitStack() as stack:
        receiver = Receiver(
            model,
            follow or "*",
            engine=engine,
            store=daemon_store(store),
            device=device,
            invite=invite,
            allow_base_mismatch=allow_base_mismatch,
            max_loaded=max_loaded,
            grace=grace,
            label=label,
            engine_api_key=os.environ.get("EPAUP_ENGINE_API_KEY"),
            engine_path_map=engine_path_map,
            mirror=mirror,
        )
        stack.enter_context(receiver)
        log.info("receiver %s keeps its adapters in %s", receiver.id, receiver.store / "adapters")
        if listen:
            front = serve_front(receiver, listen, api_key)
            log.info("answering on http://%s", stack.enter_context(front))
        gc.freeze()  # Or each full collection walks all of torch, and stalls every stream.
        wait_for_stop()
    log.info("stopped")
