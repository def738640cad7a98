"""`adp-router schema`."""

import json

from adp_router.config.json_schema import json_schema


def schema() -> None:
    """Print the configuration's JSON Schema, with the policy terms that are installed.

    An editor then completes and checks a file that begins: # yaml-language-server: $schema=adp-router.schema.json

    Example: adp-router schema > adp-router.schema.json
    """
    print(json.dumps(json_schema(), indent=2))
