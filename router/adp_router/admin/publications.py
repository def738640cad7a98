"""The routes by which ranks publish layer checkpoints and chunks."""

from collections.abc import Callable

from aiohttp import web

from adp_router.cache.keys import Scope
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.ranks import Rank
from adp_router.messages.errors import RefusedError
from adp_router.proxy.http import read_body
from adp_router.proxy.replies import json_reply
from adp_router.reuse.bodies import MalformedError
from adp_router.reuse.stores import Stores
from adp_router.scheduler.scheduler import Scheduler

ROUTES = (
    *("/v1/layers", "/v1/layers/withdraw", "/v1/layers/lookup", "/v1/layers/invalidate"),
    *("/v1/chunks", "/v1/chunks/withdraw"),
)
_MAX_BODY_BYTES = 6 * 2**20  # the most tokens of a call, in base64


class PublicationRoutes:
    def __init__(self, scheduler: Scheduler, stores: Stores) -> None:
        self._scheduler = scheduler
        self._stores = stores

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        kind, _, action = request.path.removeprefix("/v1/").partition("/")
        call = self._layer_call(action) if kind == "layers" else self._chunk_call(action)
        body = await read_body(request, _MAX_BODY_BYTES, self._scheduler.config.timeouts.client)
        try:
            return json_reply(call(body))
        except MalformedError as error:
            raise RefusedError(422, "invalid_body", f"The body is refused: {str(error).rstrip('.')}.") from None

    def _layer_call(self, action: str) -> Callable[[bytes], dict[str, object]]:
        index, pools = self._stores.layers, self._scheduler.config.pools
        if index is None or all(pool.layers is None for pool in pools):
            raise RefusedError(404, "not_configured", "No pool takes layer checkpoints. Give one the key layers.")
        from adp_router.reuse import layer_calls

        if action in ("lookup", "invalidate"):
            query = layer_calls.lookup if action == "lookup" else layer_calls.invalidate
            return lambda body: query(index, body)
        change = layer_calls.withdraw if action else layer_calls.publish
        return lambda body: change(index, self._pool_of, body)

    def _chunk_call(self, action: str) -> Callable[[bytes], dict[str, object]]:
        chunks, pools = self._stores.chunks, self._scheduler.config.pools
        if chunks is None or not any(endpoint.blend for pool in pools for endpoint in pool.endpoints):
            raise RefusedError(404, "not_configured", "No endpoint blends chunks. Give one blend: true.")
        change = chunks.withdraw if action else chunks.publish
        return lambda body: change(self._place_chunks, body)

    def _pool_of(self, rank_id: str, scope: Scope) -> str:
        fleet, _ = self._find(rank_id, scope)
        if fleet.config.layers is None:
            raise MalformedError("the model's pool lacks the key layers")
        return fleet.name

    def _place_chunks(self, rank_id: str, scope: Scope) -> tuple[str, Scope]:
        fleet, rank = self._find(rank_id, scope)
        if fleet.reuse is None or not rank.endpoint.config.blend:
            raise MalformedError("the rank's endpoint lacks blend: true")
        return fleet.reuse.holder(rank), fleet.reuse.chunk_scope(scope)

    def _find(self, rank_id: str, scope: Scope) -> tuple[Fleet, Rank]:
        model = self._scheduler.catalog.resolve(scope.model)
        if model is None or model.adapter is not None:
            raise MalformedError("model is not the base model of a pool")
        fleet = self._scheduler.pool_named[model.pool].fleet
        if rank_id not in fleet.ids:
            raise MalformedError("rank is not the id of one of the model's ranks, such as a/0")
        return fleet, fleet.ranks[fleet.ids.index(rank_id)]
