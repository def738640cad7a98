"""The public listener's routes: how each is served, and whether tenants stay apart on it."""

import re
from collections.abc import Collection, Iterator
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from adp_router.config.salts import bars_on
from adp_router.prompts.apis import Api

HEALTH, MODELS = "/health", "/v1/models"


class Way(Enum):
    PLACED = auto()
    """It runs the model, so a policy chooses its rank."""
    ERRAND = auto()
    """An engine's HTTP server answers it without the model."""
    OWN = auto()
    """The router answers it."""


class Tenancy(Enum):
    """What a tenant's request needs."""

    SALT = auto()
    NO_SALT = auto()
    """It leaves nothing in a cache."""
    REFUSAL = auto()
    """The router cannot keep it apart from other tenants'."""
    WAIVER = auto()
    """It is salted if it can be. The configuration accepts whatever an engine makes of that."""
    NO_KEY = auto()
    """Nobody's key comes with it."""


class Route(Struct, frozen=True):
    path: str = ""
    """As it is logged, with `{id}` for a part that varies."""
    methods: tuple[str, ...] = ("POST",)
    way: Way = Way.PLACED
    tenancy: Tenancy = Tenancy.SALT
    bars: frozenset[str] = frozenset()
    """The engines and releases that would ignore the salt."""
    api: Api | None = None
    """Set if its prompt is read."""
    family: Api | None = None
    """The API whose errors, events and ids it shares."""
    has_body: bool = True
    """If not, none is read, and so it names no model."""
    names_response: bool = False
    is_repeatable: bool = True


def _errand(path: str, *methods: str, family: Api | None = None) -> Route:
    return Route(path, methods, Way.ERRAND, Tenancy.NO_SALT, family=family, has_body=methods == ("POST",))


def _of_response(ending: str, *methods: str) -> Route:
    route = _errand(f"/v1/responses/{{id}}{ending}", *methods, family=Api.RESPONSES)
    return replace(route, has_body=False, names_response=True)


def _own(path: str) -> Route:
    return Route(path, ("GET", "HEAD"), Way.OWN)


_SCORING = "/pooling /classify /score /v1/score /rerank /v1/rerank /v2/rerank /generative_scoring"
_SALTED_BY_VLLM_ALONE = frozenset({"vllm<0.32.0", "sglang", "trtllm", "llamacpp", "openai"})
_WITHOUT_TENANTS = {
    ("POST",): """/v1/audio/transcriptions /v1/audio/translations /v1/chat/completions/batch /v1/classify /v1/decisions
        /v1/systemone /v2/embed /cohere/v2/chat /inference/v1/generate /invocations /vertex_generate
        /api/chat /api/generate /api/show /parse_function_call /separate_reasoning
        /v1/chat/completions/render /v1/completions/render /v1/messages/render /v1/responses/render
        /v1/chat/completions/derender /v1/completions/derender""",
    ("POST", "PUT"): "/generate /encode",
}
_DESCRIPTIONS = "/model_info /get_model_info /tokenizer_info /api/tags"
_SERVED = (
    *(Route(api.value, bars=bars_on(api.value), api=api, family=api) for api in Api),
    Route("/v1/responses/compact", bars=bars_on(Api.RESPONSES.value), family=Api.RESPONSES),
    *(Route(path, bars=_SALTED_BY_VLLM_ALONE) for path in _SCORING.split()),
    *(
        Route(path, methods, tenancy=Tenancy.REFUSAL)
        for methods, paths in _WITHOUT_TENANTS.items()
        for path in paths.split()
    ),
    *(replace(_errand(path, "GET"), tenancy=Tenancy.REFUSAL) for path in _DESCRIPTIONS.split()),
    *(_errand(path, "POST") for path in ("/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize")),
    _errand("/v1/messages/count_tokens", "POST", family=Api.MESSAGES),
    _errand("/v1/responses/input_tokens", "POST", family=Api.RESPONSES),
    _errand("/version", "GET"),
    _own(HEALTH),
    _own(MODELS),
)
_WITH_IDS = (
    _of_response("", "GET", "DELETE"),
    _of_response("/cancel", "POST"),
    _of_response("/input_items", "GET"),
    _own(f"{MODELS}/{{id}}"),
)
_RESPONSE_ID = r"[\w-][\w.:-]{0,255}"  # it goes on to an engine, so it holds nothing that could make another path
_PATTERNS = [
    (re.compile(route.path.replace("{id}", _RESPONSE_ID if route.names_response else ".+"), re.ASCII), route)
    for route in _WITH_IDS
]

_ADMINISTERING = """/reset_prefix_cache /reset_mm_cache /reset_encoder_cache /flush_cache /hicache/storage-backend
    /hicache/storage-backend/clear /add_external_corpus /remove_external_corpus /v1/load_lora_adapter
    /v1/unload_lora_adapter /load_lora_adapter /load_lora_adapter_from_tensors /unload_lora_adapter /pause /resume
    /pause_generation /continue_generation /abort_request /abort_requests /sleep /wake_up /release_kv_cache_memory
    /release_memory_occupation /resume_memory_occupation /init_weight_transfer_engine /shutdown_weight_transfer_engine
    /start_weight_update /start_draft_weight_update /begin_weight_update /end_weight_update /finish_weight_update
    /update_weight_version /update_weights /update_weights_from_disk /update_weights_from_distributed
    /update_weights_from_ipc /update_weights_from_tensor /init_weights_update_group /destroy_weights_update_group
    /init_weights_send_group_for_remote_instance /send_weights_to_remote_instance /get_weights_by_name /weight_checker
    /weights_checker /collective_rpc /scale_elastic_ep /fault_tolerance/apply /pd_role_switch /set_internal_state
    /slow_down /freeze_gc /start_profile /stop_profile /configure_logging /set_trace_level
    /start_expert_distribution_record /stop_expert_distribution_record /dump_expert_distribution_record"""
ADMINISTERING = frozenset(_ADMINISTERING.split())
"""Of vLLM and SGLang. Like any route that is not named above, they are served only if the configuration lists them."""
USE_BROADCAST = "use POST /v1/broadcast on the admin listener, which reaches every engine"


class Routes:
    """Those that are served by default, and those of `forward_routes`."""

    def __init__(self, forwarded: Collection[str]) -> None:
        self.exact = {route.path: route for route in _SERVED}
        for path in forwarded:
            known = self.exact.get(path, Route())
            if known.api is None and known.way is not Way.OWN:
                methods = ("GET", "POST", "PUT", "PATCH", "DELETE")
                self.exact[path] = Route(
                    path, methods, tenancy=Tenancy.WAIVER, family=known.family, is_repeatable=False
                )

    def find(self, path: str) -> Route | None:
        """`path` is as it was sent. It has to match letter for letter, whatever an engine would make of it."""
        return self.exact.get(path) or next((route for form, route in _PATTERNS if form.fullmatch(path)), None)


def preflight_of(route: Route) -> Route:
    """A browser's question whether a page may call the route."""
    return replace(_errand(route.path, "OPTIONS"), tenancy=Tenancy.NO_KEY)


def risks_of(forwarded: Collection[str]) -> Iterator[tuple[str, str]]:
    """What is wrong with an entry of `forward_routes`, and what to do about it."""
    for path in forwarded:
        if path in ADMINISTERING:
            problem = f"forward_routes opens {path} to every client, and each call reaches only one engine"
            yield problem, f"remove it, and {USE_BROADCAST}"
