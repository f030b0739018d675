import pytest

from longwatch import Watch
from longwatch.core.fields import field_tree, project
from longwatch.kube import POD

WEB = {"name": "web", "port": 80, "tls": False, "limits": {"cpu": 1, "memory": 2}}
TLS = {"name": "tls", "port": 443, "tls": True}
OBJECT = {"ports": [WEB, TLS], "args": ["a", "b"], "data": {"0": "x", "y": {"z": 1, "w": 2}}}


@pytest.mark.parametrize(
    ("paths", "kept"),
    [
        (["ports[0].name"], {"ports": [{"name": "web"}]}),
        (["ports[1].name"], {"ports": [{}, {"name": "tls"}]}),
        (["ports.1.name"], {"ports": [{}, {"name": "tls"}]}),
        (["ports[-1]"], {"ports": [{}, TLS]}),
        (["ports[2]", "ports[1].limits"], None),
        (["args[1]"], {"args": [None, "b"]}),
        (["args[*]"], {"args": ["a", "b"]}),
        (["ports[*].name"], {"ports": [{"name": "web"}, {"name": "tls"}]}),
        (["ports[port=443].name"], {"ports": [{"port": 443, "name": "tls"}]}),
        (["ports[tls=false].name"], {"ports": [{"tls": False, "name": "web"}]}),
        (["ports[port=8080]", "ports[absent=null]"], None),
        (["data[0]"], {"data": {"0": "x"}}),
        (["data[*]"], {"data": OBJECT["data"]}),
        (["data.*.z", "data.y.w"], {"data": {"y": {"z": 1, "w": 2}}}),
        (
            ["ports.limits.cpu", "ports[name=web].limits.memory", "ports[0].port"],
            {"ports": [{"name": "web", "port": 80, "limits": {"cpu": 1, "memory": 2}}]},
        ),
    ],
)
@pytest.mark.promise(name="bad-input")
def test_a_path_picks_items_by_position_by_wildcard_or_by_value(paths, kept):
    assert project(OBJECT, field_tree(paths)) == kept


def test_a_prefix_keeps_the_keys_of_one_domain():
    labels = {"a.io/x": "1", "a.io/y": "2", "a.io.evil/x": "3", "b.io/x": "4", "b.io/y": "5", "a.io": "6"}
    tree = field_tree(["metadata.labels[a.io/*]", "metadata.labels[b.io/x]"])
    kept = project({"metadata": {"labels": labels}}, tree)
    assert kept == {"metadata": {"labels": {"a.io/x": "1", "a.io/y": "2", "b.io/x": "4"}}}
    assert project({"metadata": {"labels": {"c.io/x": "1"}}}, tree) is None


@pytest.mark.parametrize(
    "path",
    [
        "spec.ports[0:2]",
        "spec.ports[0,1]",
        "spec.ports[port=80,name=web]",
        "spec.ports[port=80][name=web]",
        "spec.ports[port=80][0]",
        "spec.ports[port==80]",
        "spec.ports[port!=80]",
        "spec.ports[port>80]",
        "spec.ports[port = 80]",
        'spec.ports[name="web"]',
        "spec.ports[name=web*]",
        'spec.ports[?(@.name=="web")]',
        "spec.claims[metadata.name=data]",
        "metadata.labels['team']",
        "metadata.labels[example.com/team*]",
        "metadata.labels[*/team]",
        "metadata.labels.example.com/team",
        "$.spec",
        "{.spec}",
    ],
)
@pytest.mark.promise(name="bad-input")
def test_a_path_that_could_never_match_is_refused_and_quoted(path):
    with pytest.raises(ValueError, match="not a field path") as refusal:
        Watch(POD, fields=[path])
    assert repr(path) in str(refusal.value)
