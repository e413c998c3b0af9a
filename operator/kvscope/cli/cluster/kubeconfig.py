"""Finds the API server, the credentials and the namespace as kubectl does."""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path

import yaml
from kubernetes.aio import config
from kubernetes.aio.client.configuration import Configuration

from kvscope.cli.cluster.target import Target
from kvscope.cli.errors import CliError, NoCluster
from kvscope.plan.core.verdicts import listing

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True)
class ClusterLogin:
    configuration: Configuration
    namespace: str | None
    """The context's, or in a pod the pod's own."""
    renewal: asyncio.Task[None] | None = None
    """A cloud's token may expire before `top` or a wait has ended."""


async def log_in(target: Target) -> ClusterLogin:
    listed = str(target.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config")
    files = [path for part in listed.split(os.pathsep) if part and (path := Path(part).expanduser()).exists()]
    in_pod = os.environ.get("KUBERNETES_SERVICE_HOST") and not (target.kubeconfig or target.context)
    if not files and not in_pod:
        raise NoCluster(f"there is no kubeconfig at {listed}; set KUBECONFIG or give --kubeconfig")
    try:
        return await _from_files(files, target.context) if files else _from_pod()
    except (config.ConfigException, OSError) as error:
        raise CliError(f"cannot use the kubeconfig {listed}: {error}") from None
    except (yaml.YAMLError, ValueError, TypeError, AttributeError, KeyError):
        # Such an error quotes the file, which holds credentials.
        raise CliError(f"{listed} is not a whole kubeconfig; check it with: kubectl config view") from None


def _from_pod() -> ClusterLogin:
    configuration = Configuration()
    config.load_incluster_config(client_configuration=configuration)
    return ClusterLogin(configuration, _OWN_NAMESPACE.read_text().strip())


async def _from_files(files: list[Path], context: str | None) -> ClusterLogin:
    documents = [(file, found) for file in files if (found := yaml.safe_load(file.read_bytes()))]
    # kubectl takes the first file's current context. The library takes the last's: another cluster.
    context = context or next(filter(None, (found.get("current-context") for _, found in documents)), None)
    known = sorted({entry["name"] for _, found in documents for entry in found.get("contexts") or ()})
    if context not in known:
        cause = f"has no context {context}" if context else "names no current context"
        error = CliError if context else NoCluster
        raise error(f"the kubeconfig {cause}; give --context, one of: {listing(known, most=10) or 'none'}")
    paths, configuration = os.pathsep.join(str(file) for file, _ in documents), Configuration()
    loader = await config.load_kube_config(
        paths, context=context, client_configuration=configuration, persist_config=False
    )
    renewal = asyncio.create_task(config.refresh_token(loader, configuration))
    return ClusterLogin(configuration, loader.current_context["context"].get("namespace"), renewal)
