import re

import pytest
from pydantic import ValidationError

from longwatch.controllers.rollout.settings import RolloutSettings


def test_the_example_of_a_taint_is_one_that_nvidias_operator_starts_with():
    with pytest.raises(ValidationError) as caught:
        RolloutSettings(rollout_runtime_required_taint="no effect")
    [example] = re.findall(r"such as (\S+)", caught.value.errors()[0]["msg"])
    assert RolloutSettings(rollout_runtime_required_taint=example).rollout_runtime_required_taint == example
    assert re.fullmatch(r"[^/]{1,53}", example.partition("=")[0])
