"""Resolves a source in a Job, where it takes a claim or a workload identity that the operator lacks."""

import asyncio
import base64
import math
import secrets

from kvscope.api.base import seconds
from kvscope.api.source import SourceJob
from kvscope.controllers.kube import Kube, path_of
from kvscope.plan.core.lookups import ContentLookup
from kvscope.plan.core.world import Child, Defaults, Manifest
from kvscope.plan.rollout import platforms, pods
from kvscope.plan.status.health import pod_trouble
from kvscope.sources.job import ENV_JOB_INPUT, JobInput, parse_result
from kvscope.sources.protocol import SourceError, SourceRequest
from kvscope_runtime.contract.artifacts import Artifact
from kvscope_runtime.contract.pod import ENV_CLAIMS_DIR

_INPUT = "input.json.gz"


async def resolve_in_job(
    kube: Kube,
    namespace: str,
    lookup: ContentLookup,
    request: SourceRequest,
    *,
    previous: Artifact | None,
    defaults: Defaults,
) -> Artifact:
    # Named for the question, so that a retry or a new operator takes up a hash that is under way.
    name = f"kvscope-resolve-{lookup.key[:16]}"
    job = await kube.get("Job", namespace, name) or await kube.create(_job(name, namespace, lookup, defaults))
    if lookup.owner["uid"] not in Child(job).owners:
        raise SourceError("NameTaken", f"Job {name} is not kvscope's; delete it", stalled=True)
    await kube.apply(_input(job, JobInput(request=request, previous=previous)))
    pod = await _finished_pod(kube, job)
    log = await kube.call("GET", path_of("Pod", namespace, f"{pod.name}/log"), query={"container": "resolve"})
    await kube.delete(job)
    return parse_result(log.decode(errors="replace"))


async def _finished_pod(kube: Kube, job: Manifest) -> Child:
    namespace, name, uid = (job["metadata"][key] for key in ("namespace", "name", "uid"))
    pause = 0.25
    while True:
        await asyncio.sleep(pause := min(pause * 1.3, 10))
        now = await kube.get("Job", namespace, name)
        failed = Child(now).condition("Failed") if now else {"message": "it was deleted"}
        found = kube.list("Pod", namespace, selector=f"batch.kubernetes.io/controller-uid={uid}")
        pod = next(iter([Child(manifest) async for manifest in found]), None)
        if pod and pod.status.get("phase") == "Succeeded":
            return pod
        trouble = pod_trouble(pod) if pod else None
        if failed:
            await kube.delete(job)
        # A Job that cannot start yet is left in place for the next attempt.
        if trouble or failed:
            cause = trouble.message if trouble else failed.get("message")
            raise SourceError("JobFailed", f"the Job that reads the source cannot finish: {cause}")
        if pod is None and pause == 10:
            raise SourceError(
                "JobFailed", f"Job {name} has no pod; see why with: kubectl describe job {name}"
            )


def _job(name: str, namespace: str, lookup: ContentLookup, defaults: Defaults) -> Manifest:
    options = lookup.source.job or SourceJob()
    placement = {key: value for key, value in options.declared().items() if key not in ("timeout", "env")}
    mounts = [pods.mount("input", "/kvscope/input"), pods.mount("tmp", "/tmp", writable=True)]
    volumes = [
        # A name of its own, since the last Job's Secret may still await garbage collection.
        pods.volume("input", secret={"secretName": f"{name}-{secrets.token_hex(3)}"}),
        pods.volume("tmp", emptyDir={}),
    ]
    if claim := lookup.source.claim:
        mounts.append(pods.mount("claim", f"{pods.CLAIMS_DIR}/{claim}"))
        volumes.append(pods.volume("claim", persistentVolumeClaim={"claimName": claim, "readOnly": True}))
    container = pods.container(
        "resolve",
        image=defaults.runtime_image,
        command=["python", "-m", "kvscope.sources.job"],
        env={
            **pods.variables(options.env),
            ENV_JOB_INPUT: f"/kvscope/input/{_INPUT}",
            ENV_CLAIMS_DIR: pods.CLAIMS_DIR,
        },
        mounts=mounts,
    )
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "namespace": namespace, "ownerReferences": [lookup.owner]},
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": math.ceil(seconds(options.timeout)),
            "ttlSecondsAfterFinished": 120,
            "template": {
                "metadata": {"annotations": platforms.JOB_ANNOTATIONS},
                "spec": {
                    "securityContext": platforms.pod_security(assigned_users=defaults.assigned_users),
                    **placement,
                    "restartPolicy": "Never",
                    "automountServiceAccountToken": False,
                    "enableServiceLinks": False,
                    "containers": [container],
                    "volumes": volumes,
                },
            },
        },
    }


def _input(job: Manifest, content: JobInput) -> Manifest:
    metadata = job["metadata"]
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {
            "name": job["spec"]["template"]["spec"]["volumes"][0]["secret"]["secretName"],
            "namespace": metadata["namespace"],
            "ownerReferences": [
                {"apiVersion": "batch/v1", "kind": "Job", "name": metadata["name"], "uid": metadata["uid"]}
            ],
        },
        "data": {_INPUT: base64.b64encode(content.pack()).decode()},
    }
