import os
import threading
import time

from rankwatch.hooks.discovery import KEY, Discovery
from support.waiting import until


class Store:
    """Counts requests. A `get` of a missing key, which would block in torch, fails the test."""

    def __init__(self):
        self.values, self.requests, self.frozen = {}, 0, threading.Event()

    def _request(self):
        self.requests += 1
        while self.frozen.is_set():
            time.sleep(0.01)

    def set(self, key, value):
        self._request()
        self.values[key] = value.encode()

    def check(self, keys):
        self._request()
        return all(key in self.values for key in keys)

    def get(self, key):
        self._request()
        self.blocked = key not in self.values
        return self.values[key]

    def add(self, key, amount):
        self._request()
        self.values[key] = self.values.get(key, 0) + amount
        return self.values[key]


def rank(store, number):
    heard = []
    discovery = Discovery(store, number, heard.append)
    discovery.publish(["node-0:19401"]) if number == 0 else discovery.look_first()
    return discovery, heard


def threads():
    return set(os.listdir("/proc/self/task"))


def meet_rank_0(discovery):
    for _ in range(3):
        before = threads()
        discovery.look_again(lambda: True)
        until(lambda before=before: threads() <= before, "its thread to end")


def test_a_rank_makes_four_requests_in_all():
    store = Store()
    _, published = rank(store, 0)
    other, heard = rank(store, 1)
    meet_rank_0(other)
    assert heard == published and store.requests == 1 + 4


def test_a_rank_that_comes_before_rank_0_looks_again_once_they_have_met():
    store = Store()
    other, heard = rank(store, 1)
    assert heard == [] and not hasattr(store, "blocked")
    _, published = rank(store, 0)
    meet_rank_0(other)
    assert heard == published


def test_what_an_earlier_try_left_is_not_believed():
    store = Store()
    rank(store, 0)
    rank(store, 1)
    (seen_before, heard), (never_seen, misled) = rank(store, 1), rank(store, 2)
    assert heard == []
    _, published = rank(store, 0)
    meet_rank_0(seen_before)
    meet_rank_0(never_seen)
    assert heard == misled[-1:] == published


def test_a_frozen_store_or_junk_in_it_holds_nothing_up():
    store = Store()
    store.values[KEY] = b"junk"
    assert rank(store, 1)[1] == []
    store.frozen.set()
    before = threads()
    discovery, heard = rank(store, 1)
    discovery.look_again(lambda: True)
    discovery.close()
    assert heard == [] and threads() - before
    store.frozen.clear()
