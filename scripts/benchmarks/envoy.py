"""The configuration of Envoy that is shipped, as the benchmarks and the tests run it."""

import json
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

_SHIPPED = Path(__file__).parents[2] / "configs/envoy/envoy.yaml"


def shipped_config(port: int, picker_port: int) -> Any:
    config = YAML(typ="safe").load(_SHIPPED)
    (listener,), (_, picker) = config["static_resources"]["listeners"], config["static_resources"]["clusters"]
    listener["address"]["socket_address"]["port_value"] = port
    endpoint = picker["load_assignment"]["endpoints"][0]["lb_endpoints"][0]["endpoint"]
    endpoint["address"]["socket_address"]["port_value"] = picker_port
    return config


def filters_of(config: Any) -> Any:
    return config["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]["http_filters"]


def arguments_for(config: Any) -> list[str]:
    return ["--disable-hot-restart", "--concurrency", "1", "--log-level", "warn", "--config-yaml", json.dumps(config)]
