"""Clients that hold connections open cannot take the front, or the process, from others."""

import contextlib

import httpx

from epaup.limits import Limits
from epaup.transport import http
from epaup_rx.front.app import serve_front
from tests.fleet import eventually
from tests.receiver.front.scripted import ScriptedReceiver, connect, post_raw

STREAM = {"model": "support", "prompt": "pause", "stream": True}


def is_closed(connection):
    try:
        return connection.recv(1) == b""
    except ConnectionResetError:
        return True


def metrics(address):
    return httpx.get(f"http://{address}/metrics", trust_env=False, verify=False).text


def finishes(stream, receiver):
    receiver.go_on.set()
    with stream.makefile("rb") as lines:
        return any(b"[DONE]" in line for line in lines)


def test_a_full_port_closes_the_longest_idle_and_spares_the_busy(monkeypatch):
    monkeypatch.setattr(http, "LIMITS", Limits(connections=10))
    receiver = ScriptedReceiver()
    with serve_front(receiver, "127.0.0.1:0", None) as address, contextlib.ExitStack() as stack:
        stream = stack.enter_context(post_raw(address, STREAM))
        eventually(lambda: receiver.events)
        leaked = [stack.enter_context(connect(address)) for _ in range(100)]

        page = metrics(address)

        assert "epaup_rx_connections 10.0" in page
        assert 'epaup_rx_connections_closed_total{reason="full"} 92.0' in page
        assert all(is_closed(connection) for connection in leaked[:92])
        assert finishes(stream, receiver)


def test_a_connection_with_no_whole_request_is_closed_and_not_logged(monkeypatch, caplog):
    receiver = ScriptedReceiver()
    with serve_front(receiver, "127.0.0.1:0", None) as address, contextlib.ExitStack() as stack:
        stream = stack.enter_context(post_raw(address, STREAM))
        eventually(lambda: receiver.events)
        silent, partial, garbled = (stack.enter_context(connect(address)) for _ in range(3))
        partial.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: loc")
        garbled.sendall(b"\x16\x03\x01 not HTTP\r\n\r\n")
        assert garbled.recv(12).endswith(b" 400")

        with monkeypatch.context() as patch:
            patch.setattr(http, "_IDLE_SECONDS", 0)
            assert is_closed(silent) and is_closed(partial)

        assert 'epaup_rx_connections_closed_total{reason="idle"} 2.0' in metrics(address)
        assert finishes(stream, receiver)
    assert not caplog.records
