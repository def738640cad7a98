"""A dispatcher over ranks that exist only as state, with the time in the test's hands."""

from random import Random

import numpy as np

from adp_router.cache.keys import Prompt, Scope
from adp_router.cache.table import BlockTable
from adp_router.config.schema import PoolConfig
from adp_router.dispatch.dispatcher import Dispatcher
from adp_router.dispatch.jobs import Job
from adp_router.fleet.fleet import Fleet
from adp_router.messages.results import Usage


def prompt(*parts):
    """Each part is (name, tokens). Equal names at equal places are equal text."""
    tokens = np.concatenate([np.full(length, name, np.uint32) for name, length in parts])
    return Prompt.of(Scope("m"), tokens)


class Bench:
    def __init__(self, *endpoints, policy="default", seed=0, **pool):
        """Each endpoint is a mapping of its keys. They are named a, b, ... and learn what they hold."""
        named = [{"name": chr(97 + at), "url": f"http://h:{at + 1}", **keys} for at, keys in enumerate(endpoints)]
        self.fleet = Fleet(PoolConfig.model_validate({"endpoints": named, "policy": policy, **pool}), BlockTable(2**24))
        for endpoint in self.fleet.endpoints:
            endpoint.outage = None
        self.fleet.refresh()
        self.dispatcher = Dispatcher(self.fleet, Random(seed))
        self.now_s = 0.0
        self._names = iter(range(10_000, 10**6))

    def job(self, *parts, **fields):
        """A part that is a bare length is text like no other."""
        named = [(next(self._names), part) if isinstance(part, int) else part for part in parts]
        return Job(prompt=prompt(*named), arrived_s=self.now_s, **fields)

    def send(self, *parts, **fields):
        self.dispatcher.enqueue(job := self.job(*parts, **fields))
        self._place()
        return job

    def decoding(self, *parts, **fields):
        job = self.send(*parts, **fields)
        self.dispatcher.first_token(job, self.now_s)
        return job

    def finish(self, job, usage=None):
        self.dispatcher.release(job, usage or Usage(), self.now_s)
        self._place()

    def wait(self, seconds):
        end_s = self.now_s + seconds
        while self.dispatcher.due_s <= end_s:
            self.now_s = self.dispatcher.due_s
            self._place()
        self.now_s = end_s

    def _place(self):
        while True:
            if admitted := self.dispatcher.admit(self.now_s):
                self.dispatcher.bind(admitted, self.now_s)
            if self.dispatcher.due_s > self.now_s:
                return
