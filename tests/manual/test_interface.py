"""What the reference promises, and the table of failures."""

import re
import struct

import numpy as np
import typer
from xxhash import xxh3_64_intdigest

import adp_policies
from adp_router.cache.keys import Prompt, Scope
from adp_router.cli.main import app
from adp_router.messages.results import RULES, Blame, Cost, Retry
from adp_router.probe import frames
from adp_router.request.routes import Routes
from tests.manual.pages import page, quoted, section
from tests.support.paths import ROOT

HTTP = page("reference/http.md")


def test_every_command_and_every_error_code_of_the_public_listener_is_listed():
    sources = [
        path for path in (ROOT / "router").rglob("*.py") if path.parent.name not in ("admin", "control", "lmcache")
    ]
    codes = {code for path in sources for code in re.findall(r'\b[45]\d\d,\s*"(\w+)",\s*[f"m]', path.read_text())}
    assert len(codes) > 20
    assert codes - set(quoted(section(HTTP, "Error codes"))) == set()
    assert typer.main.get_command(app).commands.keys() - quoted(page("reference/compatibility.md")) == set()


def test_the_list_of_routes_has_those_that_are_served_by_default():
    listed, routes = {path for path in quoted(section(HTTP, "Public routes")) if path.startswith("/")}, Routes(())
    assert {path for path in listed if "{id}" not in path} == routes.exact.keys()
    assert all(routes.find(path.format(id="a")) for path in listed)


def test_the_fields_that_a_term_may_read_exist():
    rows = dict(re.findall(r"^- `(Choice|Request|Ranks)`: (.+)$", page("reference/policies.md"), re.MULTILINE))
    assert len(rows) == 3
    for name, kept in rows.items():
        assert set(re.findall(r"\w+", kept)) <= set(dir(getattr(adp_policies, name)))


def test_keys_and_frames_are_as_the_manual_specifies():
    state, keys = xxh3_64_intdigest(b"\x01\0\0\0m\xff\xff\xff\xff\x03\0\0\0red"), []
    for token in range(4):
        state = (state + token + 1) * 0x9E3779B97F4A7C15 % 2**64
        state ^= state >> 32
        keys.append(state)
    prompt = Prompt.of(Scope("m", None, "red"), np.arange(5, dtype=np.uint32))
    assert frames.write_keys(7, 2, prompt.keys(2, "m")) == struct.pack("<IBQI4x2Q", 32, 2, 7, 2, *keys[1::2])
    row = struct.pack("<8i", *range(8))
    assert frames.write_reply(7, [row, row]) == struct.pack("<IBQ3H2x", 80, 4, 7, 2, 1, 8) + row + row


def test_the_table_of_failures_has_each_result_with_its_rule():
    text = page("internals/failures.md")
    rows = {cells[1].strip(" `"): cells for line in text.splitlines() if len(cells := line.split("|")) == 7}
    places = {Retry.NOWHERE: "", Retry.OTHER_SERVER: "Another server", Retry.OTHER_RANK: "Another rank"}
    costs = {Cost.NOTHING: "Nothing", Cost.ATTEMPT: "An attempt", Cost.ATTEMPT_AND_BUDGET: "An attempt and budget"}
    for result, rule in RULES.items():
        _, _, _, place, cost, _, _ = map(str.strip, rows[result])
        if rule.retry is Retry.NOWHERE or rule.blame is Blame.CLIENT:
            assert (place, cost) == ("", "")
        else:
            assert (place.partition(",")[0], cost) == (places.get(rule.retry, "Another rank"), costs[rule.cost])
