import gc
import logging
import os
import sys
from copy import deepcopy
from functools import cache
from importlib.metadata import entry_points

import pytest
import uvloop
from hypothesis import settings

from adp_policies import registry, spec
from adp_router.sim.tokenizer import write_tokenizer
from tests.support.first_release import first_release

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Modules and collected tests live to the end, so the garbage collector need never walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(scope="session", autouse=True)
def _installed_files_are_read_once():
    """Listing the installed terms and parsing a preset are two thirds of the work of starting a router."""
    installed, preset = cache(lambda path, group: entry_points(group=group)), cache(spec._read_preset)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "entry_points", lambda group, **name: installed(tuple(sys.path), group).select(**name))
        patch.setattr(spec, "_read_preset", lambda name: deepcopy(preset(name)))
        yield


@pytest.fixture(scope="session")
def emulated_tokenizer(tmp_path_factory):
    """The folder of the tokenizer that emulated ranks use."""
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder)
    return os.fspath(folder)


@pytest.fixture(scope="session")
def released(tmp_path_factory, worker_id):
    """The environment of release 0.1.0. All workers share one copy, and so the kernels that it compiles."""
    own, base = tmp_path_factory.mktemp("unpacked"), tmp_path_factory.getbasetemp()
    shared = (base if worker_id == "master" else base.parent) / "release"
    environment = first_release(own)
    try:
        own.rename(shared)
    except OSError:
        if not shared.exists():
            raise
    return environment | {"PYTHONPATH": environment["PYTHONPATH"].replace(str(own), str(shared))}


@pytest.fixture
def by_hand(monkeypatch):
    """The history of the status page moves only by `tests.support.pages.step`."""
    monkeypatch.setattr("adp_router.observe.requests.STEP_S", 3600)


@pytest.fixture(autouse=True)
def _no_hidden_failures(caplog):
    """The router survives its own faults by logging them, which would hide them from a test."""
    yield
    records = [record for when in ("setup", "call") for record in caplog.get_records(when)]
    hidden = ("A background task failed", "failed in the router", "never retrieved", "Exception in callback")
    failures = [record for record in records if any(text in record.getMessage() for text in hidden)]
    assert not failures, "\n".join(map(logging.Formatter().format, failures))
