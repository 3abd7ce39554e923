"""A load generator light enough to share two cores with the server that it measures."""

import asyncio
import re
import time
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import uvloop

CONNECTIONS = 16
# They open one by one, as a pool's do. Opened at once, all may land on one of a server's workers.
STAGGER = 0.01


@dataclass(frozen=True)
class Load:
    per_second: float
    p99: float


def load(port: int, bodies: list[bytes], seconds: float, path: str = "/invocations") -> Load:
    """Post `bodies` in turn to `path` on loopback. Any failed request is an error."""
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n".encode()
    requests = cycle([head + b"Content-Length: %d\r\n\r\n%b" % (len(b), b) for b in bodies])
    latencies: list[float] = []

    async def connection(number: int, deadline: float) -> None:
        await asyncio.sleep(number * STAGGER)
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (sent := time.perf_counter()) < deadline:
            writer.write(next(requests))
            headers = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"content-length: (\d+)", headers)
            body = await reader.readexactly(int(length[1]) if length else 0)
            if not headers.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(f"a request failed: {body[:300]!r}")
            latencies.append(time.perf_counter() - sent)
        writer.close()

    async def run() -> float:
        start = time.perf_counter()
        await asyncio.gather(*(connection(n, start + seconds) for n in range(CONNECTIONS)))
        return time.perf_counter() - start

    elapsed = uvloop.run(run())
    return Load(len(latencies) / elapsed, float(np.quantile(latencies, 0.99)))
