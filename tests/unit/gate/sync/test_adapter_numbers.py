import json
from math import inf, nan

import pytest

from kvscope_runtime.gate.sync.adapter_numbers import check_numbers
from kvscope_runtime.gate.sync.engine import EngineError

FLOAT16, FLOAT32 = 65504.0, 3.4e38


def check(down=0.5, up=0.5, largest=FLOAT32, **settings):
    config = json.dumps({"r": 8, "lora_alpha": 16} | settings).encode()
    check_numbers({"q.lora_A.weight": down, "q.lora_B.weight": up}, config, largest=largest)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"down": nan}, "q.lora_A.weight holds a NaN"),
        ({"up": inf}, "q.lora_B.weight holds a NaN or an infinity"),
        ({"lora_alpha": nan}, "not a finite number"),
        ({"lora_alpha": 10**400}, "not a finite number"),
        ({"alpha_pattern": {"q": nan}}, "not a finite number"),
        ({"lora_alpha": -1e30}, "overflows"),
        ({"alpha_pattern": {"q": 1e30}}, "overflows"),
        ({"down": 1e12, "up": 1e12}, "overflows"),
        ({"down": 1e5, "largest": FLOAT16}, "overflows"),
        ({"lora_alpha": 4e5, "use_rslora": True, "largest": FLOAT16}, "overflows"),
    ],
)
def test_what_the_files_show_is_refused_and_a_strong_adapter_is_not(fault, cause):
    check(down=20, up=20, lora_alpha=1024, r=1, largest=FLOAT16)
    with pytest.raises(EngineError, match=cause):
        check(**fault)
