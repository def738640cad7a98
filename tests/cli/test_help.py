"""Every command explains itself."""

import re
import shlex

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from adp_router.cli.main import app

TOP = get_command(app).commands
COMMANDS = TOP | {f"endpoint {name}": command for name, command in TOP["endpoint"].commands.items()}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_whose_options_exist(name):
    result = CliRunner().invoke(app, [*name.split(), "--help"])
    assert result.exit_code == 0
    assert re.search(rf"Examples?:\s+adp-router {name}\b", result.stdout)
    options = {option for parameter in COMMANDS[name].params for option in (*parameter.opts, *parameter.secondary_opts)}
    example = COMMANDS[name].help.partition("Example")[2]
    assert {word for word in shlex.split(example) if re.fullmatch(r"--?[a-z][\w-]*", word)} <= options


def test_version():
    assert re.fullmatch(r"adp-router \d+\.\d+\.\d+\S*\n", CliRunner().invoke(app, ["--version"]).stdout)
