"""The calls that administer an engine: each engine's route for an action, and what a call does to the engine."""

from enum import StrEnum, auto


class Action(StrEnum):
    FLUSH = auto()
    PAUSE = auto()
    RESUME = auto()
    LOAD_ADAPTER = auto()
    UNLOAD_ADAPTER = auto()


PATHS: dict[str, dict[Action, str]] = {
    "vllm": {
        # Running requests hold blocks, and would make it fail. This way they are computed again.
        Action.FLUSH: "/reset_prefix_cache?reset_running_requests=true&reset_external=true",
        Action.PAUSE: "/pause?mode=wait",
        Action.RESUME: "/resume",
        Action.LOAD_ADAPTER: "/v1/load_lora_adapter",
        Action.UNLOAD_ADAPTER: "/v1/unload_lora_adapter",
    },
    "sglang": {
        Action.FLUSH: "/flush_cache",
        Action.PAUSE: "/pause_generation",
        Action.RESUME: "/continue_generation",
        Action.LOAD_ADAPTER: "/load_lora_adapter",
        Action.UNLOAD_ADAPTER: "/unload_lora_adapter",
    },
}
BODIES: dict[tuple[str, Action], dict[str, object]] = {
    ("sglang", Action.PAUSE): {"mode": "retract"},  # by default it aborts what runs
    ("sglang", Action.RESUME): {},
}

_ACTION_OF_ROUTE = {path.partition("?")[0]: action for paths in PATHS.values() for action, path in paths.items()}
_ACTION_OF_ROUTE |= {
    "/sleep": Action.PAUSE,
    "/wake_up": Action.RESUME,
    "/load_lora_adapter_from_tensors": Action.LOAD_ADAPTER,
}


def action_of(path: str) -> Action | None:
    """What a call of this path amounts to, if the router has to know."""
    return _ACTION_OF_ROUTE.get(path.partition("?")[0].rstrip("/"))


def replaces_weights(path: str) -> bool:
    """SGLang then empties its cache by itself."""
    return path.startswith("/update_weights")
