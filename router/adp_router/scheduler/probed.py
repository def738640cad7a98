"""What a sidecar keeps between a front's probe and its request."""

from adp_router.cache.keys import Prompt

_GENERATION_BYTES = 32 * 2**20
_BYTES_AN_ENTRY = 1024
_BYTES_A_TOKEN = 4


class ProbedPrompts:
    """The prompts of recent probes. If the request follows, its keys are known without reading its body."""

    def __init__(self) -> None:
        self._young: dict[tuple[str, int], Prompt] = {}
        self._old: dict[tuple[str, int], Prompt] = {}
        self._young_bytes = 0

    def keep(self, router: str, ticket: int, prompt: Prompt) -> None:
        size = _BYTES_AN_ENTRY + _BYTES_A_TOKEN * prompt.length
        self._young_bytes += size
        if self._young_bytes > _GENERATION_BYTES:
            self._young, self._old, self._young_bytes = {}, self._young, size
        self._young[router, ticket] = prompt

    def take(self, router: str, ticket: int) -> Prompt | None:
        return self._young.pop((router, ticket), None) or self._old.pop((router, ticket), None)
