"""The options as people type them, and maintenance windows across the clock changes."""

from datetime import UTC, datetime, timedelta

import pytest

from longwatch.controllers.rollout.rules.spec.options import Options, read_options
from longwatch.controllers.rollout.rules.spec.window import read_window


def read(**options):
    annotations = {f"rollout.longwatch/{name.replace('_', '-')}": text for name, text in options.items()}
    return read_options({"metadata": {"annotations": annotations}})


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def test_other_annotations_are_no_options():
    others = [
        "skyhook.nvidia.com/pause",
        "skyhook.longwatch/x",
        "rollout.argoproj.io/revision",
        "team/window",
    ]
    annotations = dict.fromkeys([*others, "rollout.longwatch/uninstallable"], "x")
    assert read_options({"metadata": {"annotations": annotations}}) == (Options(), [])


@pytest.mark.parametrize(
    ("name", "value", "spellings"),
    [
        ("approval", "first-batch", ["first-batch", "First Batch", "firstBatch", "first_batch", "first\n"]),
        ("approval", "every-batch", ["every-batch", "each-batch", "each", " EVERY "]),
        ("approval", None, ["none", "None"]),
        ("soak", timedelta(minutes=90), ["90m", "1h30m", "1h 30m", "1.5h", "90 min", "1 Hour 30 minutes\n"]),
        ("soak", timedelta(days=2), ["2d", "2 days", "48h"]),
        ("soak", timedelta(), ["0", "0s"]),
        (
            "soak_conditions",
            (("GPU", "True"), ("example.com/Stuck", "False")),
            [
                "GPU,example.com/Stuck=False",
                "GPU=true, example.com/Stuck = false",
                "- GPU\n- example.com/Stuck: False\n",
                '["GPU", "example.com/Stuck==False"]',
            ],
        ),
        ("soak_daemonsets", (("a", "b"), ("c", "d.e")), ["a/b,c/d.e", "a/b, c/d.e,", "a/b\nc/d.e\n"]),
    ],
)
def test_a_value_can_be_spelt_in_several_ways(name, value, spellings):
    for text in spellings:
        options, mistakes = read(**{"soak": "1m", name: text})
        assert (getattr(options, name), mistakes) == (value, []), text


@pytest.mark.parametrize(
    ("name", "texts", "says"),
    [
        ("approval", ["", "true", "frist-batch", "batch"], "first-batch, every-batch or none"),
        ("approved", ["true", "2"], "longwatch rollout approve"),
        ("soak", ["", "600", "-5m", "1,5h", "5ms", "1 month", "31d", "1" * 2000], "such as 90s"),
        ("soak_conditions", ["", "GPU=yes", "Stuck False", "!Stuck", "Stuck!=True"], "KernelDeadlock=False"),
        ("soak_daemonsets", ["", "cilium", "ds/cilium", "a/b/c"], "kube-system/cilium"),
        (
            "window",
            ["", "UTC", "0 2 * * 6 UTC", "Sat 22:00-Sun 04:00 UTC"],
            "Sat,Sun 02:00-06:00 Europe/Berlin",
        ),
    ],
)
def test_a_wrong_value_names_the_annotation_and_what_it_takes(name, texts, says):
    for text in texts:
        [mistake] = read(**{"soak": "1m", name: text})[1]
        assert f"rollout.longwatch/{name.replace('_', '-')} cannot be" in mistake
        assert says in mistake
        assert len(mistake) < 400


@pytest.mark.parametrize(
    "key",
    [
        "rollout.longwatch/aproval",
        "rollout.longwatch/Approval",
        "rollouts.longwatch/approval",
        "rollout.longwatch.io/approval",
        "rollout.longwach/approval",
        "longwatch/approval",
    ],
)
def test_a_mistyped_key_is_not_ignored(key):
    [mistake] = read_options({"metadata": {"annotations": {key: "first-batch"}}})[1]
    assert f"{key} is not an option (did you mean rollout.longwatch/approval?)" in mistake


def test_an_option_that_would_have_no_effect_is_a_mistake():
    assert "needs rollout.longwatch/soak" in read(soak_conditions="GPU")[1][0]
    assert "is a label" in read_options({"metadata": {"labels": {"rollout.longwatch/soak": "1m"}}})[1][0]


@pytest.mark.parametrize(
    "text",
    [
        "Sat-Sun 22:00-04:00 Europe/Berlin",
        "saturday, Sunday 22:00 \u2013 4:00 europe/berlin\n",
        "weekends 10pm-4am (Europe/Berlin)",
        "Saturdays 22:00 to 04:00; Sun 10:00 PM - 4:00 AM; Europe/Berlin",
        "Sa 22:00-04:00\nSu 22:00-04:00\nEurope/Berlin",
    ],
)
def test_a_window_can_be_spelt_in_several_ways(text):
    assert read_window(text) == read_window("Sat,Sun 22:00-04:00 Europe/Berlin")


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("Sat 02:00-06:00", "must end with UTC or a time zone"),
        ("Sat 02:00-06:00 EST", "not 'EST'"),
        ("Sat 02:00-06:00 Europe/Berln", "not 'Europe/Berln'"),
        ("Sta 02:00-06:00 UTC", "'sta' is not a day"),
        ("Sat 02:00-25:00 UTC", "25:00 is not a time"),
        ("Sat 2-6 UTC", "morning or evening"),
        ("Sat 10:00-11pm UTC", "on both times"),
        ("Sat 02:00-02:00 UTC", "00:00-24:00"),
        ("Sat UTC", "a range of times"),
    ],
)
def test_a_wrong_window_says_which_part_is_wrong(text, says):
    with pytest.raises(ValueError, match=says):
        read_window(text)


def test_a_window_belongs_to_the_day_on_which_it_opens():
    window = read_window("Fri-Sun 22:00-04:00; Wed 00:00-24:00 UTC")
    is_open = {
        "2030-01-04T03:00": False,  # A Friday.
        "2030-01-04T21:59:59": False,
        "2030-01-04T22:00": True,
        "2030-01-07T03:59:59": True,
        "2030-01-07T04:00": False,
        "2030-01-09T23:59": True,
        "2030-01-10T00:00": False,
    }
    assert {at: window.is_open(utc(at)) for at in is_open} == is_open
    assert window.describe_opening(utc("2030-01-07T04:00:30")) == "Wed 2030-01-09 00:00 UTC"


@pytest.mark.parametrize(
    ("text", "day", "opens", "minutes"),
    [
        # Berlin's clocks go from 02:00 to 03:00 on 31 March 2030, and from 03:00 to 02:00 on 27 October.
        ("Sun 01:00-05:00 Europe/Berlin", "2030-03-23", "2030-03-24T00:00", 240),
        ("Sun 01:00-05:00 Europe/Berlin", "2030-03-30", "2030-03-31T00:00", 180),
        ("Sun 02:30-04:00 Europe/Berlin", "2030-03-30", "2030-03-31T01:00", 60),
        ("Sun 02:00-03:00 Europe/Berlin", "2030-03-30", "2030-04-07T00:00", 0),
        ("Sun 01:00-05:00 Europe/Berlin", "2030-10-26", "2030-10-26T23:00", 300),
        ("Sun 02:00-02:30 Europe/Berlin", "2030-10-26", "2030-10-27T00:00", 60),
        ("Sun 01:00-05:00 Australia/Lord_Howe", "2030-10-05", "2030-10-05T14:30", 210),
    ],
)
@pytest.mark.promise(name="careful-rollouts")
def test_a_window_follows_the_clock_on_the_wall_when_it_changes(text, day, opens, minutes):
    window, start = read_window(text), utc(day)
    assert window.opens(start).astimezone(UTC) == utc(opens)
    assert sum(window.is_open(start + timedelta(minutes=n)) for n in range(2 * 24 * 60)) == minutes
