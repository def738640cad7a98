"""A mock of the Kubernetes API's list and watch of pods and InferencePools. tests/kubernetes runs the real one."""

import asyncio
import json
import uuid

from aiohttp import web

from tests.support.stubs import Stub

LWS = {
    "replica_label": "leaderworkerset.sigs.k8s.io/group-key",
    "index_label": "leaderworkerset.sigs.k8s.io/worker-index",
    "leader_only": True,
}


def pod(name, address, *, ready=True, labels=None, restarts=0, phase="Running", **metadata):
    return {
        "metadata": {"name": name, "uid": str(uuid.uuid4()), "labels": labels or {}, **metadata},
        "status": {
            "phase": phase,
            "podIP": address,
            "conditions": [{"type": "Ready", "status": str(ready)}],
            "containerStatuses": [{"restartCount": 0}],
            "initContainerStatuses": [{"restartCount": restarts}],
        },
    }


def group_pod(group, index, address, size=2, **options):
    """As a LeaderWorkerSet names and labels it."""
    labels = {LWS["replica_label"]: f"key{group}", LWS["index_label"]: str(index)}
    annotations = {"leaderworkerset.sigs.k8s.io/size": str(size)}
    return pod(f"group-{group}" + f"-{index}" * bool(index), address, labels=labels, annotations=annotations, **options)


def inference_pool(*ports, labels=None, name="llm", **spec):
    selector = {"matchLabels": labels or {"app": "engine"}}
    return {
        "apiVersion": "inference.networking.k8s.io/v1",
        "kind": "InferencePool",
        "metadata": {"name": name},
        "spec": {"selector": selector, "targetPorts": [{"number": port} for port in ports], **spec},
    }


def write_kubeconfig(path, cluster, user, namespace):
    context = {"cluster": "test", "user": "test", "namespace": namespace}
    sections = {"cluster": cluster, "user": user, "context": context}
    content = {f"{kind}s": [{"name": "test", kind: section}] for kind, section in sections.items()}
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "test", **content}))
    return str(path)


class ApiServer(Stub):
    """Serves namespace `llm`. Changing `pods` directly is a change that no watch hears of."""

    def __init__(self, folder, ssl=None):
        super().__init__(routes={"/api/v1/namespaces/llm/pods": self._answer}, ssl=ssl)
        self.pods = {}
        self.token = "first-token"
        self.page_size = 100
        self.fault = None
        """Given the query, it may give the response."""
        self.queries = []
        self.watches = []
        self._version = 1
        self._folder = folder

    @property
    def lists(self):
        return sum("watch" not in query and "continue" not in query for query in self.queries)

    def discover(self, **keys):
        token_file = self._folder / "token"
        token_file.write_text(f"{self.token}\n")
        user = {"tokenFile": str(token_file)}
        kubeconfig = write_kubeconfig(self._folder / "kubeconfig", {"server": self.url}, user, "llm")
        return ({} if "inference_pool" in keys else {"selector": "app=engine"}) | {"kubeconfig": kubeconfig, **keys}

    def serve_inference_pools(self):
        """Gives a server that keeps them as this one keeps pods, and answers at this one's address."""
        pools = ApiServer(self._folder)
        self.routes["/apis/inference.networking.k8s.io/v1/namespaces/llm/inferencepools"] = pools._answer
        return pools

    def put(self, *pods):
        for one in pods:
            kind = "MODIFIED" if one["metadata"]["name"] in self.pods else "ADDED"
            self.pods[one["metadata"]["name"]] = one
            self.announce(kind, one)

    def delete(self, name):
        self.announce("DELETED", self.pods.pop(name))

    def announce(self, kind, subject):
        self._version += 1
        subject["metadata"]["resourceVersion"] = str(self._version)
        self.send(json.dumps({"type": kind, "object": subject}).encode() + b"\n")
        return str(self._version)

    def send(self, item):
        """Bytes for each watch, or "end", or "drop"."""
        for watch in self.watches:
            watch.put_nowait(item)

    async def _answer(self, request):
        self.queries.append(dict(request.query))
        if request.headers.get("authorization") != f"Bearer {self.token}":
            return web.Response(status=401)
        if self.fault and (response := self.fault(request.query)) is not None:
            return response
        if "watch" in request.query:
            return await self._watch(request)
        start = int(request.query.get("continue", 0))
        pods, end = list(self.pods.values()), start + self.page_size
        metadata = {"resourceVersion": str(self._version), "continue": str(end) if end < len(pods) else ""}
        return web.json_response({"metadata": metadata, "items": pods[start:end]})

    async def _watch(self, request):
        if request.query["resourceVersion"] != str(self._version):  # it keeps no history
            return web.Response(status=410)
        response, items = web.StreamResponse(), asyncio.Queue()
        self.watches.append(items)
        try:
            await response.prepare(request)
            while isinstance(item := await items.get(), bytes):
                await response.write(item)
            if item == "drop":
                request.transport.abort()
            return response
        finally:
            self.watches.remove(items)
