"""Nothing in this release of vLLM is undecided, and the review would say if something were."""

import vllm
from vllm.v1.core.sched.scheduler import Scheduler

from kvscope_runtime.contract import engine_options as options
from kvscope_runtime.gate.access import fields, routes
from kvscope_runtime.vllm_bridge.api_server import schemas
from kvscope_runtime.vllm_bridge.compat import releases
from tests.engine import review


def test_every_flag_variable_route_field_and_hook_is_decided():
    assert review.open_questions() == {}
    assert releases.require_supported() == vllm.__version__


def test_the_review_sees_every_route_and_its_fields():
    app = review.widest_app()
    others = {"/invocations", "/v1/realtime", "/collective_rpc", "/v1/load_lora_adapter"}
    assert {route.path for route in app.routes} >= {*routes.ALLOWED, *others}
    declared = schemas.declared_fields(app)
    assert declared.keys() == {path for path, route in routes.ALLOWED.items() if route.method == "POST"}
    assert all("model" in names for names in declared.values())


def test_the_review_prints_what_the_tables_lack(monkeypatch, capsys):
    monkeypatch.delitem(options.FLAGS, "max-num-seqs")
    monkeypatch.delitem(options.VARIABLES, "VLLM_API_KEY")
    monkeypatch.delitem(routes.ALLOWED, "/version")
    monkeypatch.delitem(fields.REFUSED, "background")
    monkeypatch.delattr(Scheduler, "_preempt_request")
    assert review.main() == 1
    printed = capsys.readouterr().out
    for expected in "--max-num-seqs", "VLLM_API_KEY", "/version", "`background` of /v1/responses", "`queue`":
        assert expected in printed
