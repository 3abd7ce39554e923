"""Serving the calls that are waiting together, which costs little more than serving one."""

import asyncio
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise

import pandas as pd

from promotion.errors import InputError
from promotion.models.features import Features
from promotion.serving.dispatch import Served
from promotion.serving.http.bodies import Body, Json
from promotion.serving.router import Router

QUICK_ROWS, BATCH_ROWS = 64, 512
# XGBoost scores outside the interpreter, so one batch can be scored while another is prepared.
THREADS = 3


class Batcher:
    """A queue that serves calls in batches: those that came while the last batch was served.

    Threads help only a process that is `alone`. Beside other workers they find no idle core.
    """

    def __init__(self, router: Router, alone: bool = True) -> None:
        self._router, self._quick_rows = router, QUICK_ROWS if alone else BATCH_ROWS
        self._waiting: list[tuple[Body, asyncio.Future[Served]]] = []
        self._workers = ThreadPoolExecutor(THREADS, thread_name_prefix="promotion-serve")
        self._draining: list[asyncio.Task[None]] = []

    async def serve(self, call: Body) -> Served:
        future: asyncio.Future[Served] = asyncio.get_running_loop().create_future()
        self._waiting.append((call, future))
        # Only our own models are known to be safe in several threads at once.
        most = THREADS if len(call) > 1 and self._is_ours else 1
        self._draining = [task for task in self._draining if not task.done()]
        if len(self._draining) < most:
            self._draining.append(asyncio.create_task(self._drain()))
        return await future

    async def _gather(self) -> None:
        """Let in the calls that have arrived, and wait for no other."""
        known = 0
        while known < len(self._waiting) < QUICK_ROWS:
            known = len(self._waiting)
            await asyncio.sleep(0)  # the loop reads its sockets
            await asyncio.sleep(0)  # their handlers queue the calls

    async def _drain(self) -> None:
        await self._gather()
        while self._waiting:
            rows = accumulate(len(call) for call, _ in self._waiting)
            count = max(1, bisect_right(list(rows), BATCH_ROWS))
            batch, self._waiting = self._waiting[:count], self._waiting[count:]
            calls = [call for call, _ in batch]
            if self._is_quick(calls):
                results = self._serve_all(calls)
            else:
                loop = asyncio.get_running_loop()
                results = await loop.run_in_executor(self._workers, self._serve_all, calls)
            for (_, future), result in zip(batch, results, strict=True):
                if future.done():  # its caller hung up
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)

    @property
    def _is_ours(self) -> bool:
        routes = self._router.follower.routes
        return routes.production.ours and not any(e.serves_foreign for e in routes.experiments)

    def _is_quick(self, calls: list[Body]) -> bool:
        """Whether these gain nothing from a thread, and can wait on nothing."""
        routes = self._router.follower.routes
        return (
            sum(len(call) for call in calls) <= self._quick_rows
            and self._is_ours
            and not any(experiment.may_block for experiment in routes.experiments)
        )

    def _serve_all(self, calls: list[Body]) -> list[Served | Exception]:
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, call in enumerate(calls):
            groups[self._likeness(call) or index].append(index)
        results: dict[int, Served | Exception] = {}
        for group in groups.values():
            results |= zip(group, self._serve_alike([calls[index] for index in group]), strict=True)
        return [results[index] for index in range(len(calls))]

    def _likeness(self, call: Body) -> Hashable:
        """Make a key that is equal for calls that get the same answers together as apart."""
        records, ids = call.rows, call.request_ids
        if not (isinstance(records, list) and records and call.joinable):
            return None
        if self._router.config.task == "ranking":
            return None
        if ids is not None and len(ids) != len(records):
            return None
        if self._is_ours:
            return ids is None, tuple(records[0])
        # Someone else's model may depend on the types that pandas infers for a whole column.
        types = tuple(map(type, records[0].values()))
        alone = len(records) > 1 or not (isinstance(call, Json) and call.is_frame)
        return None if alone else (ids is None, tuple(records[0]), types)

    def _serve_alike(self, calls: list[Body]) -> list[Served | Exception]:
        try:
            if len(calls) == 1:
                return [self._router.serve(calls[0], calls[0].request_ids)]
            ids = [id for call in calls for id in call.request_ids or ()] or None
            rows = Features.join(calls).rows
            served = self._router.serve(Features(rows, sum(call.nbytes for call in calls)), ids)
            if served.predictions.shape[:1] != (len(rows),):
                raise InputError("its answer cannot be shared out by row")
        except Exception as error:  # noqa: BLE001 (it is raised again for its own caller)
            if len(calls) == 1 or not isinstance(error, InputError):
                return [error] * len(calls)
            return [result for call in calls for result in self._serve_alike([call])]
        output = served.predictions
        by_row = output.iloc if isinstance(output, pd.DataFrame) else output
        ends = accumulate((len(call) for call in calls), initial=0)
        return [Served(by_row[a:b], served.request_ids[a:b]) for a, b in pairwise(ends)]
