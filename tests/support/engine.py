"""The real launcher on a hand-built bundle and store, with no operator; and stock vLLM to compare it with.

    with EnginePod(folder) as pod:
        pod.apply(**bundles.private("a", "b"))
        cached(pod.complete("a", "some prompt"))

Each server has a loopback address of its own, as a pod has an IP.
"""

import json
import secrets
from pathlib import Path

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvscope.sandbox.processes import Process, answers
from kvscope_runtime.contract import identity
from kvscope_runtime.contract import pod as layout
from tests.support import bundles, reference
from tests.support.content import store_content, version_of
from tests.support.inside import INSTALLED, engine_environment, vllm_python
from tests.support.models import tiny_model, write_files
from tests.support.waiting import eventually

BLOCK = 32
FLAGS = {"dtype": "float32", "block-size": BLOCK, "max-model-len": 4096, "kv-cache-memory-bytes": 32 << 20}
# On a GPU, CUDA graphs and async scheduling stay on as in production, and several engines share the device.
_DEVICE_FLAGS = (
    {"gpu-memory-utilization": 0.1, "async-scheduling": True} if INSTALLED else {"enforce-eager": True}
)
LORA = {"enable-lora": True, "max-loras": 2, "max-cpu-loras": 2, "max-lora-rank": 16}
_IDENTITY_FLAGS = {
    "dtype": identity.DTYPE,
    "block-size": identity.BLOCK_SIZE,
    "data-parallel-size": identity.DATA_PARALLEL_SIZE,
    "pipeline-parallel-size": identity.PIPELINE_PARALLEL_SIZE,
    "nnodes": identity.NODES,
    "max-model-len": identity.MAX_MODEL_LEN,
    "max-lora-rank": identity.MAX_LORA_RANK,
}


def text(tokens):
    """A prompt that nobody has sent before."""
    return secrets.token_hex(tokens)[:tokens]


def cached(response):
    """The reused tokens in the usage of a chat or a completion."""
    assert response.status_code == 200, response.text
    return (response.json()["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0


def reason(response):
    return response.headers["cache-status"].rpartition("detail=")[2]


def is_computed_from(response, prompt, adapter=None):
    """Whether the tiny model and this adapter, with nothing cached, give the completion's logprobs."""
    choice = response.json()["choices"][0]
    expected = reference.logprobs(prompt, choice["text"], model=tiny_model(), adapter=adapter)
    return choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)


class _Server:
    def __init__(self, folder, *, flags, env, fork):
        """`flags` adds to `FLAGS`: True is a bare flag, and None takes one away."""
        self.folder = Path(folder)
        self.log = self.folder / "engine.log"
        self.address = "127.{}.{}.{}".format(*(1 + secrets.randbelow(250) for _ in range(3)))
        self.flags = FLAGS | _DEVICE_FLAGS | (flags or {})
        scheme = "https" if "ssl-certfile" in self.flags else "http"
        self.url = f"{scheme}://{self.address}:{layout.SERVING_PORT}"
        self.http = httpx2.Client(base_url=self.url, timeout=300, trust_env=False)
        (self.folder / "tmp").mkdir(parents=True, exist_ok=True)
        self.env = engine_environment(fork=fork) | {"TMPDIR": str(self.folder / "tmp")} | (env or {})
        self.process = None

    def __enter__(self):
        try:
            self.start()
            self.wait_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.http.close()
        if self.process:
            self.process.stop()

    def wait_ready(self):
        self.process.wait_until(lambda: answers(f"{self.url}/health"), timeout=600)

    def complete(self, tenant, prompt, *, headers=None, **fields):
        body = {"prompt": prompt, "max_tokens": 1, "temperature": 0} | fields
        return self.post(tenant, "/v1/completions", body, headers=headers)

    def chat(self, tenant, content, *, system=None, headers=None, **fields):
        messages = [{"role": "system", "content": system}] if system else []
        body = {"messages": [*messages, {"role": "user", "content": content}], "max_tokens": 1} | fields
        return self.post(tenant, "/v1/chat/completions", {"temperature": 0} | body, headers=headers)

    def stream(self, tenant, prompt, *, headers=None, **fields):
        """A context manager, entered once the first token has been computed."""
        body = {"model": bundles.MODEL, "prompt": prompt, "temperature": 0, "stream": True} | fields
        headers = self.headers(tenant) | (headers or {})
        return self.http.stream("POST", "/v1/completions", json=body, headers=headers)

    def post(self, tenant, path, body, *, headers=None):
        body = {"model": bundles.MODEL} | body
        return self.http.post(path, json=body, headers=self.headers(tenant) | (headers or {}))

    def headers(self, tenant, principal="main"):
        return {"Authorization": f"Bearer {bundles.key_of(tenant, principal)}"}

    def _run(self, module, *arguments):
        given = {name: value for name, value in self.flags.items() if value is not None}
        flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]
        self.process = Process([vllm_python(), "-m", module, *arguments, *flags], log=self.log, env=self.env)


class StockEngine(_Server):
    """Plain vLLM. It takes any key, and isolates nothing unless a request brings a `cache_salt`."""

    def __init__(self, folder, *, model=None, flags=None, env=None, fork=True):
        super().__init__(folder, flags=flags, env=env, fork=fork)
        self._model = write_files(self.folder / "model", model or tiny_model())

    def start(self):
        self._run(
            "vllm.entrypoints.launchers.api_server.entry",
            *(f"--model={self._model}", f"--served-model-name={bundles.MODEL}", f"--host={self.address}"),
            *("--enable-prompt-tokens-details", "--disable-uvicorn-access-log"),
        )


class EnginePod(_Server):
    def __init__(
        self,
        folder,
        *,
        model=None,
        flags=None,
        env=None,
        fork=True,
        chat_template=None,
        rewrites=(),
        **policy,
    ):
        """`model` is `{name: bytes}`, and `policy` gives fields of the first bundle."""
        super().__init__(folder, flags=flags, env=env, fork=fork)
        self.admin = httpx2.Client(
            base_url=f"http://{self.address}:{layout.ADMIN_PORT}", timeout=120, trust_env=False
        )
        self.store, self.state = self.folder / "store", self.folder / "state"
        self.bundle_file = self.folder / "bundle" / layout.BUNDLE_KEY
        for each in (self.store, self.state, self.bundle_file.parent):
            each.mkdir(exist_ok=True)
        model = model or tiny_model()
        self.model_digest = self.add_content(model)
        given = {key: str(self.flags[flag]) for flag, key in _IDENTITY_FLAGS.items() if self.flags.get(flag)}
        given |= {identity.REWRITES: ",".join(sorted(rewrites))} if rewrites else {}
        self._version = version_of(model, chat_template=chat_template, settings=given)
        self.bundle = None
        self.write_bundle(**policy)

    def start(self):
        self.env = {layout.ENV_POD_NAME: "chat-0"} | self.env
        self.env |= {
            layout.ENV_IDENTITY: identity.identity_digest(self._version.identity),
            layout.ENV_LISTEN_ADDRESS: self.address,
            layout.ENV_BUNDLE_DIR: str(self.bundle_file.parent),
            layout.ENV_STORE_DIR: str(self.store),
            layout.ENV_STATE_DIR: str(self.state),
        }
        self._run(layout.ENGINE_MODULE)

    def stop(self):
        self.admin.close()
        super().stop()

    def wait_ready(self):
        self.process.wait_until(lambda: answers(f"{self.admin.base_url}{layout.READY_PATH}"), timeout=600)

    def add_content(self, files):
        """Puts a model or an adapter in the store as the fetcher does, and returns its digest."""
        return store_content(self.store, files)

    def write_bundle(self, **policy):
        """A whole new bundle: what `policy` leaves out is gone."""
        serial = self.bundle.serial + 1 if self.bundle else 1
        self.bundle = bundles.bundle(serial=serial, version=self._version, **policy)
        self.mount(self.bundle.pack())

    def mount(self, data):
        draft = self.bundle_file.with_suffix(".new")
        draft.write_bytes(data)
        draft.replace(self.bundle_file)

    def apply(self, **policy):
        """Returns the report once the gate enforces the bundle and its adapters and prefixes settle."""
        self.write_bundle(**policy)
        digests = {each.digest for adapter in self.bundle.adapters for each in adapter.revisions}

        def settled():
            report = self.report(serial=self.bundle.serial, wait=30)
            progress = [*report.adapters.values(), *report.public_prefixes.values()]
            is_done = digests <= report.adapters.keys() and all(each.state != "pending" for each in progress)
            return report.serial == self.bundle.serial and is_done and report

        return eventually(settled)

    def report(self, **query):
        token = {"Authorization": f"Bearer {bundles.CONTROL_TOKEN}"}
        answer = self.admin.get(layout.STATUS_PATH, params=query, headers=token).raise_for_status()
        return layout.PodReport.model_validate_json(answer.content)

    def metric(self, name, **labels):
        """The sum over the samples that have these labels."""
        families = text_string_to_metric_families(self.admin.get(layout.METRICS_PATH).text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def records(self):
        lines = self.log.read_text(errors="replace").split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith('{"event":"kvscope.request"')]

    def record(self, response):
        wanted = response.headers["x-request-id"]
        return eventually(lambda: next((r for r in self.records() if r["request_id"] == wanted), None))
