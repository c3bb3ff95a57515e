"""One HTTP download, as a generator. A thread of its own reads ahead while the caller decodes."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Generator, Mapping

import aiohttp
from yarl import URL

from epaup.limits import MIB
from epaup.system.cancellation import Cancellation
from epaup.transport.resolver import Resolver

_CHUNKS_AHEAD = 16


class DownloadError(Exception):
    """Its text never quotes the URL, which may be a secret."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status


class Download:
    """The bytes at `url` from `offset` on. Each MiB may take `patience` seconds to come."""

    def __init__(
        self, url: str, headers: Mapping[str, str], proxy: str | None, offset: int, patience: float
    ) -> None:
        self._url = url
        self._headers = {
            **headers,
            "Range": f"bytes={offset}-",
            "Accept-Encoding": "identity",
            "User-Agent": "epaup",
        }
        self._proxy = proxy
        self._offset = offset
        self._patience = patience
        self._arrived: queue.SimpleQueue[bytes | DownloadError] = queue.SimpleQueue()
        self._room = threading.Semaphore(_CHUNKS_AHEAD)
        self._stop = Cancellation()

    def chunks(self, cancellation: Cancellation) -> Generator[bytes, None, None]:
        """Raises DownloadError. Closing it drops the connection."""
        threading.Thread(None, asyncio.run, "epaup-mirror", (self._run(),), daemon=True).start()
        try:
            while True:
                with cancellation.interrupting(self._interrupt):
                    chunk = self._arrived.get()
                    if isinstance(chunk, DownloadError):
                        raise chunk
                if not chunk:
                    return
                self._room.release()
                yield chunk
        finally:
            self._stop.cancel()
            self._room.release()

    def _interrupt(self) -> None:
        self._arrived.put(DownloadError("it was cancelled"))

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        reading = asyncio.ensure_future(self._read())

        def stop_reading() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has just closed.
                loop.call_soon_threadsafe(reading.cancel)

        try:
            with self._stop.interrupting(stop_reading):
                await reading
            self._arrived.put(b"")
        except DownloadError as error:
            self._arrived.put(error)
        except TimeoutError:
            self._arrived.put(DownloadError("it is too slow"))
        except (Exception, asyncio.CancelledError) as error:
            self._arrived.put(DownloadError(type(error).__name__))

    async def _read(self) -> None:
        url = URL(self._url, encoded=True)  # A signature covers the link's exact spelling.
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=Resolver()),
            headers=self._headers,
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(total=None),
        )
        # No socket timeout limits a server that answers a byte at a time.
        async with (
            asyncio.timeout(self._patience) as deadline,
            session,
            session.get(
                url, proxy=self._proxy, allow_redirects=False, read_bufsize=MIB
            ) as response,
        ):
            if response.status not in (200, 206):
                raise DownloadError(f"it answered {response.status}", response.status)
            await self._hand_over(response, deadline)

    async def _hand_over(self, response: aiohttp.ClientResponse, deadline: asyncio.Timeout) -> None:
        clock = asyncio.get_running_loop().time
        skip = self._offset if response.status == 200 else 0  # It ignored the range.
        since_reprieve = 0
        async for chunk in response.content.iter_any():
            seconds_left = (deadline.when() or 0) - clock()
            if len(chunk) > skip:
                self._room.acquire()  # The caller's time is not held against the server.
                self._stop.check()
                self._arrived.put(chunk[skip:])
            skip = max(0, skip - len(chunk))
            since_reprieve += len(chunk)
            if since_reprieve >= MIB:
                seconds_left = self._patience
                since_reprieve = 0
            deadline.reschedule(clock() + seconds_left)
