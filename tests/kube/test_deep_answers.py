"""The API server takes 10,000 levels of nesting, and orjson only 1,024."""

import json

import pytest

from longwatch.kube import POD, Unreadable, reading
from longwatch.kube.targets import Target

TARGET = Target("list", POD)
LEAF = {'a"]': [1, -2.5e3, True, False, None, "}, \\", "é", {}, []], "b": ""}


def nested(depth):
    return ('{"a]": [' * depth + json.dumps(LEAF) + "]}" * depth).encode()


def test_a_deep_value_is_read_as_it_is():
    value = reading.decode(TARGET, nested(4900))
    for _ in range(4900):
        [value] = value["a]"]
    assert value == LEAF


@pytest.mark.parametrize(
    "content",
    [nested(600)[:-1], nested(600) + b"}", b'{"a" 1}', b"<html>"],
    ids=["cut", "long", "bad", "html"],
)
def test_a_damaged_answer_is_refused(content):
    with pytest.raises(Unreadable):
        reading.decode(TARGET, content)
