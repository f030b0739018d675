"""Labels and valid selectors over so few keys and values that they often meet."""

from hypothesis import strategies as st

_KEYS, _VALUES = st.sampled_from(["env", "tier", "example.com/zone"]), st.sampled_from(["a", "b", ""])
_EXPRESSIONS = st.fixed_dictionaries(
    {"key": _KEYS, "operator": st.sampled_from(["In", "NotIn"]), "values": st.lists(_VALUES, min_size=1)}
) | st.fixed_dictionaries({"key": _KEYS, "operator": st.sampled_from(["Exists", "DoesNotExist"])})

LABELS = st.dictionaries(_KEYS, _VALUES)
SELECTORS = st.fixed_dictionaries(
    {},
    optional={
        "matchLabels": st.dictionaries(_KEYS, _VALUES, max_size=1),
        "matchExpressions": st.lists(_EXPRESSIONS, max_size=2),
    },
)
