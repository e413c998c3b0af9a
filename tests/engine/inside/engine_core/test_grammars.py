import threading
from concurrent.futures import ThreadPoolExecutor

from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from kvscope_runtime.vllm_bridge.compat.patches import Patches
from kvscope_runtime.vllm_bridge.engine_core.grammars import share_compilers
from tests.support.rig import Rig, stamp


def test_a_scopes_slow_grammars_hold_up_only_its_own():
    rig, stuck = Rig(), threading.Event()
    manager, patches = rig.scheduler.structured_output_manager, Patches(scheduler=rig.scheduler)
    manager.tokenizer, manager.executor = None, ThreadPoolExecutor(1)
    share_compilers(manager, patches)
    assert patches.missing(()) == []
    manager.backend = manager._get_backend = lambda name: None
    manager._create_grammar = lambda request, *_: request.num_tokens == 2 or stuck.wait()

    def compiling(who, tokens):
        sampling = SamplingParams(structured_outputs=StructuredOutputsParams(regex="a"))
        sampling.structured_outputs._backend = "xgrammar"
        request = rig.request(who, tokens, sampling=sampling)
        manager.grammar_init(request)
        return request.structured_output_request._grammar

    slow = [compiling(stamp("a", caller=f"key-{number}"), [1]) for number in range(4)]
    own = compiling(stamp("a"), [1, 2])
    assert compiling(stamp("b"), [1, 2]).result(timeout=30)
    assert not own.done()
    stuck.set()
    assert all(each.result(timeout=30) for each in (*slow, own))
