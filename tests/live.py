"""A live round on a real registry, with a clock that the test moves."""

import time

from harness.project import customers, weak
from promotion.rounds.machine import Machine
from promotion.serving.router import Router

LIVE = {"traffic": "live", "label_window": "1h", "min_days": 0, "ramp_after": 20}


class Clock:
    def __init__(self):
        self.now = time.time()

    def __call__(self):
        return self.now


class Live:
    """A project with a live round under way, a router, and a clock that the test moves."""

    def __init__(self, project):
        self.project, self.clock, self.routers, self.batches = project, Clock(), [], 100

    def start(self, task="binary", incumbent=weak, online=(), **config):
        self.task = task
        self.project.setup(task, online=LIVE | dict(online), **config)
        self.project.register(incumbent)
        return self.begin()

    def begin(self):
        self.project.promote(now=self.clock())
        self.router = self.replica()
        return self

    def replica(self):
        self.routers.append(Router(self.project.path, self.clock))
        return self.routers[-1]

    def rows(self, count):
        self.batches += 1
        frame = customers(count, self.batches, self.task)
        return frame.drop(columns="y"), frame["y"].tolist()

    def send(self, count, relabel=lambda label: label):
        features, labels = self.rows(count)
        ids = self.router.predict(features).request_ids
        self.router.feedback(
            [{"request_id": i, "label": relabel(y)} for i, y in zip(ids, labels, strict=True)]
        )
        return ids

    def look(self, after=3700):
        """Let time pass, run the monitor, and let the routers catch up."""
        for router in self.routers:
            router.dispatcher.recorder.flush()
            router.exchange_alarms()
        self.clock.now += after
        result = Machine(self.project.config, clock=self.clock).monitor()
        for router in self.routers:
            router.follower.refresh()
        return result

    def until(self, done, count=600, **options):
        for _ in range(20):
            self.send(count, **options)
            if done(result := self.look()):
                return result
        raise AssertionError(result.reason)
