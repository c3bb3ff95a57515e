"""Host names for aiohttp, whose own resolver fails once the main thread has ended."""

import asyncio
import socket
from typing import Any

from aiohttp.abc import AbstractResolver

from epaup.system.threads import Workers

_lookups = Workers(16, "epaup-lookup")


class Resolver(AbstractResolver):
    async def resolve(self, host: str, port: int = 0, family: int = socket.AF_INET) -> list[Any]:
        return await asyncio.wrap_future(_lookups.submit(_look_up, host, port, family))

    async def close(self) -> None:
        pass


def _look_up(host: str, port: int, wanted: int) -> list[dict[str, Any]]:
    flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
    return [
        {
            "hostname": host,
            "host": socket.getnameinfo(address, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)[0],
            "port": port,
            "family": family,
            "proto": proto,
            "flags": flags,
        }
        for family, _, proto, _, address in socket.getaddrinfo(
            host, port, wanted, socket.SOCK_STREAM
        )
    ]
