"""A real etcd and kube-apiserver on loopback. No kubelet runs, so tests write the pods' status themselves."""

import json
import secrets
import subprocess
import time
from pathlib import Path

import trustme

from scripts.kubernetes.manifests import PROGRAMS
from tests.support.apiserver import write_kubeconfig
from tests.support.ports import free_ports

NAMESPACE = "adp-router"
_START_TIMEOUT_S = 180
_DEFINITIONS = Path(__file__).with_name("definitions.yaml")


class ControlPlane:
    def __init__(self, folder):
        self.folder = folder
        self.port, self._etcd_port, self._peer_port = free_ports(3)
        self._environment = {"HOME": str(folder)}  # nothing that could lead to another cluster
        self._processes = {}
        authority, token = trustme.CA(), secrets.token_hex(16)
        certificate = authority.issue_cert("127.0.0.1")
        authority.cert_pem.write_to_path(folder / "ca.crt")
        certificate.cert_chain_pems[0].write_to_path(folder / "server.crt")
        certificate.private_key_pem.write_to_path(folder / "server.key")
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self.admin_kubeconfig = self.kubeconfig("admin", token)

    def kubeconfig(self, name, token):
        cluster = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": str(self.folder / "ca.crt")}
        return write_kubeconfig(self.folder / f"{name}.kubeconfig", cluster, {"token": token}, NAMESPACE)

    def start_etcd(self):
        client, peer = f"http://127.0.0.1:{self._etcd_port}", f"http://127.0.0.1:{self._peer_port}"
        self._start(
            "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={client}",
            f"--advertise-client-urls={client}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )

    def start_api_server(self):
        process = self._start(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{self._etcd_port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-issuer=https://127.0.0.1:{self.port}",
            "--service-account-key-file=server.key",
            "--service-account-signing-key-file=server.key",
            "--service-cluster-ip-range=10.96.0.0/24",
        )
        deadline_s = time.monotonic() + _START_TIMEOUT_S
        while self.try_kubectl("get", "--raw=/readyz").returncode:
            is_starting = process.poll() is None and time.monotonic() < deadline_s
            assert is_starting, (self.folder / "kube-apiserver.log").read_text()[-3000:]
            time.sleep(0.5)

    def stop(self, *names):
        for name in names or list(self._processes):
            process = self._processes.pop(name)
            process.kill()
            process.wait()

    def try_kubectl(self, *arguments, given=None):
        command = [PROGRAMS / "kubectl", f"--kubeconfig={self.admin_kubeconfig}", *arguments]
        text = None if given is None else json.dumps(given)
        return subprocess.run(command, input=text, env=self._environment, capture_output=True, text=True, timeout=60)

    def kubectl(self, *arguments, given=None):
        done = self.try_kubectl("--warnings-as-errors", *arguments, given=given)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def define_gateway_kinds(self):
        self.kubectl("apply", "-f", _DEFINITIONS)
        self.kubectl("wait", "--for=condition=Established", "-f", _DEFINITIONS)

    def pod_of(self, deployment, name):
        """The pod that a controller would make."""
        template = json.loads(self.kubectl("get", "deployment", deployment, "-o=json"))["spec"]["template"]
        return {"apiVersion": "v1", "kind": "Pod", **template, "metadata": {**template["metadata"], "name": name}}

    def _start(self, name, *arguments):
        with (self.folder / f"{name}.log").open("ab") as log:
            command = [PROGRAMS / name, *arguments]
            process = subprocess.Popen(command, cwd=self.folder, env=self._environment, stdout=log, stderr=log)
        self._processes[name] = process
        return process
