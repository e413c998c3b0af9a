"""Real etcd, kube-apiserver and kube-controller-manager, with all their state in one folder."""

import base64
import contextlib
import ipaddress
import json
import secrets
import ssl
from pathlib import Path

from kvscope.sandbox.certificates import write_certificate, write_key
from kvscope.sandbox.installs import conda_programs
from kvscope.sandbox.kubectl import Kubectl
from kvscope.sandbox.processes import Process, answers, free_port

ISSUER = "https://kubernetes.default.svc"

# A socket in the private folder, so that other users of the machine cannot read the Secrets.
_ETCD = "unix://etcd.sock:0"
# Endpoints may not be loopback addresses, and the node sends no heartbeats.
_CONTROLLERS = "*,-endpoint,-endpointslice,-endpointslicemirroring,-nodelifecycle"


def kubernetes_programs() -> Path:
    return conda_programs("kubernetes-server=1.34", "kubernetes-client=1.34", "etcd")


class ControlPlane:
    """Runs inside a `with` block. Without a node, pods stay Pending."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.kubeconfig = self.folder / "kubeconfig"
        self.kubectl = Kubectl(self.folder / "bin" / "kubectl", self.kubeconfig)
        self.certificate = self.folder / "tls.crt"
        self.key = self.folder / "tls.key"
        self.token = secrets.token_hex(16)
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        # Drawn at random, so that several sandboxes can run side by side.
        block = f"127.{16 + secrets.randbelow(224)}.{secrets.randbelow(64) * 4}.0/22"
        self.service_network, self.pod_network = ipaddress.IPv4Network(block).subnets()
        self._running = contextlib.ExitStack()

    def __enter__(self) -> "ControlPlane":
        try:
            self._write_files()
            self._start_etcd()
            self._start_api_server()
            self._start_controller_manager()
        except BaseException:
            self._running.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()

    def restart_api_server(self) -> None:
        """Kills it, and returns when a new one is ready on the same port. Call it from a lasting thread."""
        self._api_server.stop()
        self._start_api_server()

    def ssl_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.certificate)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return context

    def write_kubeconfig(self, path: Path, *, token: str) -> Path:
        """Also for acting as a ServiceAccount, with the output of `kubectl create token`."""
        authority = base64.b64encode(self.certificate.read_bytes()).decode()
        cluster = {"server": self.url, "certificate-authority-data": authority}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": "sandbox", "user": {"token": token}}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox"}}],
            "current-context": "sandbox",
        }
        path.touch(mode=0o600)
        path.write_text(json.dumps(config, indent=2))
        return path

    def _write_files(self) -> None:
        self.kubectl.program.parent.mkdir(parents=True, exist_ok=True)
        self.folder.chmod(0o700)
        self.kubectl.program.symlink_to(kubernetes_programs() / "kubectl")
        write_certificate(certificate=self.certificate, key=self.key)
        write_key(self.folder / "service-accounts.key")
        (self.folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        self.write_kubeconfig(self.kubeconfig, token=self.token)

    def _start(self, program: str, flags: dict[str, object]) -> Process:
        command = [str(kubernetes_programs() / program), *(f"--{k}={v}" for k, v in flags.items())]
        process = Process(command, log=self.folder / "logs" / f"{program}.log", cwd=self.folder, env={})
        return self._running.enter_context(process)

    def _start_etcd(self) -> None:
        peer = "unix://etcd-peer.sock:0"
        flags: dict[str, object] = {
            "data-dir": "etcd",
            "listen-client-urls": _ETCD,
            "advertise-client-urls": _ETCD,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
            "unsafe-no-fsync": "true",
            "log-level": "warn",
        }
        self._start("etcd", flags).wait_until((self.folder / _ETCD.removeprefix("unix://")).exists)

    def _start_api_server(self) -> None:
        flags = {
            "etcd-servers": _ETCD,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": self.port,
            "tls-cert-file": self.certificate,
            "tls-private-key-file": self.key,
            "token-auth-file": "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": ISSUER,
            "service-account-key-file": "service-accounts.key",
            "service-account-signing-key-file": "service-accounts.key",
            "service-cluster-ip-range": self.service_network,
            "kubelet-preferred-address-types": "InternalIP",
            "kubelet-client-certificate": self.certificate,
            "kubelet-client-key": self.key,
        }
        self._api_server = self._start("kube-apiserver", flags)
        self._api_server.wait_until(lambda: self._answers("/readyz"))

    def _start_controller_manager(self) -> None:
        flags = {
            "kubeconfig": self.kubeconfig,
            "controllers": _CONTROLLERS,
            "leader-elect": "false",
            "secure-port": 0,
            "service-account-private-key-file": "service-accounts.key",
            "root-ca-file": self.certificate,
            "flex-volume-plugin-dir": "volume-plugins",
            "kube-api-qps": 200,
            "kube-api-burst": 400,
        }
        self._start("kube-controller-manager", flags).wait_until(
            lambda: self._answers("/api/v1/namespaces/default/serviceaccounts/default")
        )

    def _answers(self, path: str) -> bool:
        return answers(self.url + path, token=self.token, verify=self.ssl_context())
