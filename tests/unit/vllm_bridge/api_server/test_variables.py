import pytest

from kvscope_runtime.contract import engine_options as options
from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.vllm_bridge.api_server import settings


@pytest.mark.parametrize(
    "name", [name for name, each in options.VARIABLES.items() if each.verdict == "refused"]
)
def test_a_variable_that_would_undo_isolation_is_refused_unless_it_is_off(name):
    settings.prepare_environment(variables := {name: "0"})
    assert (variables[name], variables["VLLM_USE_RUST_FRONTEND"]) == ("0", "0")
    with pytest.raises(Unfit, match=name):
        settings.prepare_environment({name: "1"})
