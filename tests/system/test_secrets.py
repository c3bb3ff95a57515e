"""A secret in the wrong place, in each form that it arrives in, is in no error and no log."""

import base64
import contextlib
import logging
import random
import socket
import traceback
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from epaup import Client, EpaupError
from epaup.secrecy import hide_secrets
from epaup_rx import Receiver, borrow
from epaup_tx import Admin, Publisher
from epaup_tx.gateway.app import Gateway
from epaup_tx.gateway.facts import EngineFlags
from tests.fleet import Fleet
from tests.synthetic import Training, square

RANDOM = random.Random(0)
KEY = ec.derive_private_key(RANDOM.getrandbits(255), ec.SECP256R1())
PEM, OLD_PEM = (
    KEY.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption()).decode()
    for form in (serialization.PrivateFormat.PKCS8, serialization.PrivateFormat.TraditionalOpenSSL)
)
BODY = "".join(PEM.splitlines()[1:-1])
ENCODED = base64.b64encode(PEM.encode()).decode()
INVITE = base64.urlsafe_b64encode(RANDOM.randbytes(500)).decode()
TOKEN = base64.urlsafe_b64encode(RANDOM.randbytes(33)).decode()
HEX = RANDOM.randbytes(16).hex()
PASSWORD = "correct.horse.battery"

# What is typed, and the part of it that is secret.
SECRETS = {
    "PEM": (PEM, BODY[48:]),
    "older PEM": (OLD_PEM, "".join(OLD_PEM.splitlines()[1:-1])[8:]),
    "escaped PEM": (PEM.replace("\n", "\\n"), BODY[48:]),
    "PEM on one line": (f'"{" ".join(PEM.split())}"', BODY[48:]),
    "PEM's body": (BODY, BODY[48:]),
    "PEM in base64": (ENCODED, ENCODED[40:]),
    "invite": (f"epaup1_{INVITE}", INVITE),
    "assigned invite": (f"export EPAUP_INVITE='epaup1_{INVITE}'", INVITE),
    "invite with no start": (INVITE, INVITE),
    "token": (TOKEN, TOKEN),
    "hex key": (HEX, HEX[4:]),
    "URL": (f"postgresql://me:{PASSWORD}@127.0.0.1:PORT/db", PASSWORD),
    "URL with marks": (f"https://me:a@b/c#{PASSWORD}@127.0.0.1:PORT", PASSWORD),
    "URL with no scheme": (f"me:{PASSWORD}@127.0.0.1:PORT", PASSWORD),
    "URL with no host": (f"https://me:{PASSWORD}", PASSWORD),
    "query": (f"http://127.0.0.1:PORT/v1?api_key={PASSWORD}", PASSWORD),
    "libpq's words": (f"host=127.0.0.1 port=PORT password={PASSWORD}", PASSWORD),
}


def shows(text, secret):
    return any(secret[at : at + 10].lower() in text.lower() for at in range(len(secret) - 9))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("secrets")) as fleet:
        fleet.adapter = Training(square(1, 8), rank=2).step().save(fleet.folder / "adapter")
        with Publisher(fleet.home) as publisher:
            publisher.publish(fleet.adapter, "support")
        yield fleet


def calls(fleet, stack):
    home, adapter = fleet.home, fleet.adapter
    admin, publisher = stack.enter_context(Admin(home)), stack.enter_context(Publisher(home))

    def using(client, method, *arguments):
        return getattr(stack.enter_context(client), method)(*arguments)

    return {
        "home": lambda s: using(Client(s), "list"),
        "invite": lambda s: Client(home, invite=s),
        "key": lambda s: using(Publisher(home, key=s), "publish", adapter, "other"),
        "root key": lambda s: using(Admin(home, root_key=s), "rotate_root"),
        "public key": lambda s: admin.enrol(s, "*"),
        "certificate": lambda s: admin.renew_tls(s, s, s),
        "key's id": lambda s: admin.revoke_key(s, resign=False),
        "invite's id": admin.revoke_invite,
        "role": admin.invite,
        "address": lambda s: admin.invite(address=s),
        "catalog": lambda s: admin.move(s, str(fleet.folder / "blobs")),
        "source": lambda s: publisher.publish(s, "other"),
        "base": lambda s: publisher.publish(adapter, "other", base=s),
        "canary": lambda s: publisher.publish(adapter, "support", canary=s),
        "expiry": lambda s: publisher.publish(adapter, "support", expires=s),
        "name": publisher.rollback,
        "version": publisher.pin,
        "store": lambda s: borrow("support", s, timeout=0).__enter__(),
        "engine": lambda s: Receiver(engine=s, home=home),
        "engine's URL": lambda s: Receiver(engine=f"vllm=?{s}", home=home),
        "sampler": lambda s: Gateway(
            "policy", [f"?{s}"], publisher, flags=EngineFlags(), timeout=1
        ),
    }


@pytest.mark.parametrize("form", SECRETS)
def test_no_call_repeats_a_secret(fleet, form, tmp_path, monkeypatch, caplog):
    typed, secret = SECRETS[form]
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.DEBUG, "epaup")
    leaks = {}
    with contextlib.ExitStack() as stack:
        deaf = stack.enter_context(socket.socket())  # Bound, so that the port is no one else's.
        deaf.bind(("127.0.0.1", 0))
        typed = typed.replace("PORT", str(deaf.getsockname()[1]), 1 if "127." in typed else 0)
        for place, call in calls(fleet, stack).items():
            caplog.clear()
            with pytest.raises((EpaupError, OSError)) as caught:
                call(typed)
            said = "".join(traceback.format_exception(caught.value)) + caplog.text
            if shows(said, secret):
                leaks[place] = caught.value
    assert not leaks


@pytest.mark.parametrize(
    ("command", "variable"),
    [
        (["epaup-tx", "publish", "."], "EPAUP_KEY"),
        (["epaup-tx", "keys", "make"], "EPAUP_KEY"),
        (["epaup-tx", None], None),
        (["epaup-tx", "list", "--json", "a", "--", None], None),
        (["epaup-rx", "serve"], "EPAUP_MAX_LOADED"),
    ],
)
def test_no_command_repeats_a_secret(fleet, command, variable):
    for typed, secret in (SECRETS["PEM"], SECRETS["invite"]):
        arguments = [word or typed for word in command]
        done = fleet.run(*arguments, env={variable: typed} if variable else None)
        assert done.returncode == 2 and not shows(done.stdout + done.stderr, secret)


def test_a_secret_is_never_signed_or_made_a_folders_name(fleet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    invite = SECRETS["invite"][0]
    with Publisher(fleet.home) as publisher:
        with pytest.raises(EpaupError, match="an invite was given where the reason belongs"):
            publisher.retire("support", reason=invite)
        with pytest.raises(EpaupError, match="a password was given where the label db belongs"):
            publisher.publish(fleet.adapter, "support", labels={"db": SECRETS["URL"][0]})
        with pytest.raises(EpaupError, match="a private key was given where a path belongs"):
            publisher.fetch("support", PEM)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("value", "said", "shown"),
    [
        ("open-sesame-now\n", "no open-sesame-now here", "no [hidden] here"),
        ("hunter2", "no file /etc/hunter2", "no file /etc/[hidden]"),
        ("postgres", "'postgres' is no postgres:// URL", "[hidden] is no postgres:// URL"),
    ],
)
def test_a_key_of_any_form_is_hidden_if_the_environment_has_it(monkeypatch, value, said, shown):
    monkeypatch.setenv("PGPASSWORD", value)
    assert str(EpaupError(said)) == shown


@pytest.mark.parametrize("password", ["hunter2", "pass.word"])
def test_a_short_password_is_not_repeated_where_a_secrets_file_belongs(
    fleet, password, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:
        places = calls(fleet, stack)
        for place in ("invite", "key", "root key", "catalog"):
            with pytest.raises(EpaupError) as caught:
                places[place](password)
            assert password not in str(caught.value), place


def test_most_random_tokens_of_32_characters_are_known_by_their_form_alone():
    draws = random.Random(0)
    tokens = [base64.urlsafe_b64encode(draws.randbytes(24)).decode() for _ in range(1000)]
    assert sum(hide_secrets(token) == token for token in tokens) < 70


@pytest.mark.parametrize(
    "text",
    [
        "write it as postgresql://USER@HOST:PORT/DATABASE, or http://HOST:PORT",
        "http://127.0.0.1:8000/v1/models/policy@3 has lost policy@3-1a2b: hf://org/repo@main",
        "http://[::1]:8000 and s3://bucket/prefix?endpoint=https://store:9000, pad_token=<pad>",
        "give the line that starts with epaup1_, and no more",
        "HuggingFaceTB/SmolVLM2-256M-Video-Instruct is no Qwen3_5MoeForConditionalGeneration",
        "TheBloke/CodeLlama-34B-Instruct-GPTQ, GPTBigCodeForSequenceClassification",
        f"mlruns/0/{HEX}/artifacts, {HEX}@3, revision {HEX}01234567, blobs/{HEX}{HEX}",
        "task-specific-adapter-number-12, hf_hub_download_with_retries",
        f"/models--HuggingFaceTB--SmolVLM2/snapshots/{'a1b2' * 10}/config.json",
        "GPTNeoXForCausalLMWithValueHead, SeamlessM4TForTextToSpeechWithLoRA",
        "/data/hf_Llama3_8B_instruct_v2/Llama-3-8B-SFT-r16-a32-20240101123456, sk-support-chat-2024",
        f"sha256:{HEX}{HEX} is ghcr.io/acme/base:v1@sha256:{HEX}{HEX}",
    ],
)
def test_what_only_resembles_a_secret_is_shown(text):
    assert hide_secrets(text) == text
