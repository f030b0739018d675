import re
from importlib import import_module

from tests.release.reference import PAGE, render, undocumented
from tests.release.surface import MODULES


def test_the_api_reference_is_up_to_date():
    assert PAGE.read_text() == render(), "run: python -m tests.release.reference"


def test_the_reference_has_every_public_name_with_signatures_and_docstrings():
    page = render()
    listed = set(re.findall(r"^(?:###|\|) `(\w+)`", page, flags=re.MULTILINE))
    assert listed == {name for module in MODULES for name in import_module(module).__all__}
    assert "def owner_reference(owner: dict[str, Any] | Resource) -> dict[str, Any]" in page
    assert "#### `Kube.get`" in page
    assert "\n- `label_selector`: " in page
    assert list(undocumented()) == []
