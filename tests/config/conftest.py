from textwrap import dedent

import pytest

from adp_router.config.document import ConfigError, Document
from adp_router.config.load import load_config


@pytest.fixture
def load(tmp_path):
    """Load text or bytes as router.yaml, in the test's own folder."""

    def load(content):
        path = tmp_path / "router.yaml"
        path.write_bytes(content if isinstance(content, bytes) else dedent(content).encode())
        return load_config(Document.read(path))

    return load


@pytest.fixture
def refusal(load, tmp_path):
    """What the operator reads about a wrong file, with the folder left out."""

    def refusal(content):
        with pytest.raises(ConfigError) as caught:
            load(content)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return refusal
