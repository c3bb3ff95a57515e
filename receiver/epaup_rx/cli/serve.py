import contextlib
import gc
import logging
import os
from pathlib import Path
from typing import Annotated

from typer import Option

from epaup.terminal import InviteOption, LogJsonOption, MirrorOption, become_daemon, wait_for_stop
from epaup_rx.defaults import GRACE_SECONDS, MAX_LOADED

log = logging.getLogger("epaup.receiver")

StoreOption = Annotated[
    Path | None,
    Option(
        envvar="EPAUP_STORE", metavar="DIR", help="Where releases are kept. Default: in the home."
    ),
]


def serve(
    store: StoreOption = None,
    follow: Annotated[
        list[str] | None,
        Option(
            envvar="EPAUP_FOLLOW",
            metavar="PATTERN",
            help="A name, or a prefix and '*'. Repeatable. Default: all.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        Option(
            envvar="EPAUP_MODEL", metavar="M", help="A base model to run here: a Hub id or folder."
        ),
    ] = None,
    device: Annotated[
        str | None,
        Option(envvar="EPAUP_DEVICE", metavar="D", help="Where --model runs: cpu, cuda or cuda:N."),
    ] = None,
    engine: Annotated[
        str | None,
        Option(
            envvar="EPAUP_ENGINE",
            metavar="KIND=WHERE",
            help="vllm=URL, sglang=URL or llama.cpp=BASE.gguf.",
        ),
    ] = None,
    engine_path_map: Annotated[
        str | None,
        Option(
            envvar="EPAUP_ENGINE_PATH_MAP",
            metavar="HERE=THERE",
            help="Where the engine sees the store.",
        ),
    ] = None,
    listen: Annotated[
        str | None,
        Option(
            envvar="EPAUP_RX_LISTEN",
            metavar="HOST:PORT",
            help="Serve the OpenAI API, health and metrics.",
        ),
    ] = None,
    allow_base_mismatch: Annotated[
        bool,
        Option(
            "--allow-base-mismatch",
            envvar="EPAUP_ALLOW_BASE_MISMATCH",
            help="Run adapters of another base.",
        ),
    ] = False,
    max_loaded: Annotated[
        int,
        Option(
            envvar="EPAUP_MAX_LOADED", metavar="N", help="The most releases in the engine at once."
        ),
    ] = MAX_LOADED,
    grace: Annotated[
        float | None,
        Option(
            envvar="EPAUP_GRACE",
            metavar="SECONDS",
            help=f"How long a replaced version stays loaded. Default: {GRACE_SECONDS} with --engine.",
        ),
    ] = None,
    label: Annotated[
        str | None,
        Option(
            envvar="EPAUP_LABEL",
            metavar="TEXT",
            help="What status calls it. Default: the host's name.",
        ),
    ] = None,
    invite: InviteOption = None,
    mirror: MirrorOption = None,
    log_json: LogJsonOption = False,
) -> None:
    """Follow adapters and keep them live: in a model, in an engine, or as folders.

    EPAUP_API_KEY guards --listen, and EPAUP_ENGINE_API_KEY is sent to the engine.
    """
    from epaup.home import find_home, make_home
    from epaup_rx.beside import daemon_store
    from epaup_rx.receiver import Receiver

    become_daemon(log_json)
    api_key = os.environ.get("EPAUP_API_KEY")
    if listen:
        from epaup_rx.front import bind_front, serve_front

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
