import pytest

from kvscope_runtime.gate.sync.adapter_reach import Fate, Rehearsal, Way, check_reach
from kvscope_runtime.gate.sync.engine import Unusable

Q, K = ([f"{module}.lora_{half}.weight" for half in "AB"] for module in "qk")


def check(*ways_of_k, peak=1.0, way_of_q=Way.APPLIED):
    """Each way is that of one worker."""
    fates = (dict.fromkeys(Q, Fate(way_of_q, "q")) | dict.fromkeys(K, Fate(way, "k")) for way in ways_of_k)
    peaks = dict.fromkeys([*Q, *K], 1.0) | {K[1]: peak}
    check_reach(peaks, [Rehearsal(each, layers=["q"]) for each in fates], repeats_base=lambda _: False)


@pytest.mark.parametrize("way", [way for way in Way if way < Way.APPLIED])
def test_a_tensor_must_reach_one_worker_whole(way):
    check(way, Way.APPLIED)
    with pytest.raises(Unusable, match=f"2 of its 4 tensors would not be applied. {K[0]}, {K[1]}: "):
        check(way, way)


def test_a_misfit_on_one_worker_is_one_for_all():
    with pytest.raises(Unusable, match="not that of the model's k"):
        check(Way.MISFIT, Way.APPLIED, peak=0.0)


def test_an_untrained_pair_may_be_left_out_unless_nothing_is_applied():
    check(Way.TOWERS_OFF, peak=0.0)
    with pytest.raises(Unusable, match="4 of its 4"):
        check(Way.TOWERS_OFF, peak=0.0, way_of_q=Way.NO_LAYER)


def test_no_workers_answer_is_no_approval():
    with pytest.raises(Unusable, match="4 of its 4"):
        check()
