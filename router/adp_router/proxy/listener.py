"""The public listener: relays a request, or answers it."""

import re

from aiohttp import web

from adp_router.proxy.calls import Caller
from adp_router.proxy.delivery import Delivery
from adp_router.proxy.relay import Relay
from adp_router.proxy.replies import Relayed, response_of
from adp_router.request import phases
from adp_router.request.reception import Reception
from adp_router.request.refusals import shutting_down
from adp_router.request.rewriting import STREAM_FORMS
from adp_router.request.tenants import Origin

_ORIGIN_OF_URL = re.compile(r"\Ahttps?://[^/?#]*", re.IGNORECASE)  # a client of a proxy sends the whole URL


class Listener:
    def __init__(self, reception: Reception, relay: Relay) -> None:
        self._reception = reception
        self._relay = relay

    def drain(self) -> None:
        self._relay.keeps_clients = False
        self._reception.drain()

    def end_all(self) -> None:
        """Answer with 503, or cut the reply where it has begun."""
        self.drain()
        passing = {context: exchange for exchange, context in self._relay.exchanges.items() if exchange.is_passing}
        for context in self._reception.contexts:
            exchange = passing.get(context)
            if exchange is not None and exchange.client.is_committed:
                exchange.end("recall")
            else:
                context.interrupt(shutting_down())

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        reception, target, method = self._reception, request.raw_path, request.method
        if target[:1] != "/":
            target = _ORIGIN_OF_URL.sub("", target)
        if (context := reception.open(method, target, request.raw_headers)) is None:
            return response_of(await reception.answer(method, target, request.raw_headers, Origin(request.remote)))
        intake = reception.intake
        if intake.tenants is not None:
            context.origin = Origin(request.remote)
        caller = Caller(request, context, self._relay, reception.clock)
        delivery, client = Delivery(caller, reception), caller.client
        try:
            await phases.serve(context, delivery, intake, reception.scheduler, reception.clock)
            return Relayed(keep_alive=client.keeps_alive and client.is_ended)
        except ConnectionError:
            raise
        except Exception as error:  # noqa: BLE001 - the client still gets an answer
            reply = await reception.refuse(context, error)
            if client.status and not client.is_committed:
                client.cut(STREAM_FORMS[context.route.family].cut_event)
            return Relayed(keep_alive=False) if client.status else response_of(reply)
        finally:
            delivery.close()
            reception.close(context, client.status)
