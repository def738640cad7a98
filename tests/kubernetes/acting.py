"""What a test does in place of an operator, a controller and a kubelet."""

import asyncio
import json


async def kubectl(cluster, *arguments, given=None):
    return await asyncio.to_thread(cluster.kubectl, *arguments, given=given)


async def start_pod(cluster, name, address, *, deployment="replica", ready=True):
    pod = await asyncio.to_thread(cluster.pod_of, deployment, name)
    pod["spec"]["nodeName"] = "node"  # a pod on no node is deleted without terminating
    await kubectl(cluster, "create", "-f-", given=pod)
    await set_status(cluster, name, ready=ready, phase="Running", podIP=address, podIPs=[{"ip": address}])


async def set_status(cluster, name, *, ready, **status):
    patch = {"status": {"conditions": [{"type": "Ready", "status": str(ready)}], **status}}
    await kubectl(cluster, "patch", "pod", name, "--subresource=status", "--type=merge", "-p", json.dumps(patch))
