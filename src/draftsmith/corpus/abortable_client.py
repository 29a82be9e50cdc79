"""Lets one thread abort the requests of others. Only OpenAI's asynchronous client can be cancelled."""

import asyncio
import threading
from concurrent.futures import CancelledError, Future
from typing import Any

import openai


class AbortableClient:
    def __init__(self, **client_options: Any) -> None:
        self._client = openai.AsyncOpenAI(**client_options)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._lock = threading.Lock()
        self._in_flight: set[Future[Any]] = set()
        self._is_closed = False

    def post(self, route: str, body: dict[str, Any]) -> Any:
        with self._lock:
            if self._is_closed:
                raise CancelledError
            future = asyncio.run_coroutine_threadsafe(self._client.post(route, body=body, cast_to=object), self._loop)
            self._in_flight.add(future)
        future.add_done_callback(self._in_flight.discard)
        return future.result()

    def close(self) -> bool:
        """Close every connection, which makes the server abort its request. Return whether there was any."""
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
            in_flight = self._in_flight.copy()
        for future in in_flight:
            future.cancel()
        if not was_closed:
            asyncio.run_coroutine_threadsafe(self._finish(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
        return bool(in_flight)

    async def _finish(self) -> None:
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        await self._client.close()
