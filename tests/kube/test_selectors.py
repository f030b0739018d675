import asyncio
import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longwatch.kube import CONFIG_MAP, POD_DISRUPTION_BUDGET, Invalid, InvalidSelector, Selector
from tests.kube.objects import named, names

KEYS, VALUES = ["a", "in", "example.com/b"], ["", "1", "notin"]
OPERATORS = ["In", "NotIn", "Exists", "DoesNotExist"]
EXPRESSIONS = [
    {"key": key, "operator": operator, "values": list(values)}
    for key in KEYS
    for operator in OPERATORS
    for size in ((1, 2, 3) if operator.endswith("In") else (0,))
    for values in itertools.combinations(VALUES, size)
]


def having(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}


def test_null_selects_nothing_and_empty_selects_everything():
    for labels in (None, {}, {"nothing": ""}):
        assert not Selector.parse(None).matches(labels)
        assert Selector.parse({}).matches(labels)
        assert Selector.parse({"matchLabels": None, "matchExpressions": []}).matches(labels)


@pytest.mark.parametrize(
    ("selector", "cause"),
    [
        ({"app": "web"}, "unknown field 'app'"),
        ("app=web", "must be an object"),
        ({"matchLabels": ["a"]}, "must be a map"),
        ({"matchLabels": {"a": 1}}, "value 1 for 'a' must be a string"),
        ({"matchLabels": {"a": "b,c=d"}}, "value 'b,c=d'"),
        ({"matchExpressions": [{"key": "a", "operator": "In", "values": "abc"}]}, "must be a list"),
        ({"matchExpressions": ["a"]}, "must be an object"),
        (having("a", "Gt", "1"), "operator 'Gt'"),
        (having("a", "In"), "needs values"),
        (having("a", "Exists", "1"), "takes no values"),
    ],
)
def test_a_bad_selector_is_refused_with_its_cause(selector, cause):
    with pytest.raises(InvalidSelector, match=cause):
        Selector.parse(selector)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.lists(st.sampled_from(EXPRESSIONS), max_size=4),
    st.dictionaries(st.sampled_from(KEYS), st.sampled_from(VALUES)),
)
def test_terms_are_anded_in_any_order(expressions, labels):
    whole, mirrored = (
        Selector.parse({"matchExpressions": terms}) for terms in (expressions, expressions[::-1] * 2)
    )
    assert (whole, hash(whole), str(whole)) == (mirrored, hash(mirrored), str(mirrored))
    assert whole.matches(labels) == all(
        Selector.parse({"matchExpressions": [e]}).matches(labels) for e in expressions
    )


async def test_it_matches_what_the_server_matches(kube, namespace):
    chance = random.Random(1)
    labels = {
        f"o{n:02}": {key: chance.choice(VALUES) for key in KEYS if chance.random() < 0.7} for n in range(24)
    }
    await asyncio.gather(*(kube.create(CONFIG_MAP, named(name, namespace, labels[name])) for name in labels))
    selectors = [None, {}, *({"matchExpressions": [expression]} for expression in EXPRESSIONS)]
    selectors += [
        {
            "matchLabels": {chance.choice(KEYS): chance.choice(VALUES)},
            "matchExpressions": chance.sample(EXPRESSIONS, n % 3),
        }
        for n in range(60)
    ]
    for selector in map(Selector.parse, selectors):
        selected = names(await kube.list(CONFIG_MAP, namespace, labels=selector))
        assert selected == [name for name in labels if selector.matches(labels[name])], selector


async def test_it_refuses_what_the_server_refuses(kube, namespace):
    chance = random.Random(2)
    texts = [
        "",
        "a\n",
        "é",
        "٣",
        "a b",
        "a" * 63,
        "a" * 64,
        "a" * 253 + "/b",
        "a" * 254 + "/b",
        "a/" + "b" * 64,
    ]
    texts += ["".join(chance.choices("aaZ0-_./", k=chance.randint(1, 5))) for _ in range(60)]
    selectors = [having(text, "Exists") for text in texts] + [{"matchLabels": {"a": text}} for text in texts]
    selectors += [having("a", op, *values) for op in [*OPERATORS, "in", ""] for values in ([], ["1"], ["-"])]
    verdicts = []
    for n, selector in enumerate(selectors):
        try:
            await kube.create(POD_DISRUPTION_BUDGET, named(f"b{n}", namespace, spec={"selector": selector}))
        except Invalid:
            verdicts.append(False)
            with pytest.raises(InvalidSelector):
                Selector.parse(selector)
        else:
            verdicts.append(True)
            Selector.parse(selector)
    assert min(verdicts.count(True), verdicts.count(False)) > 20
