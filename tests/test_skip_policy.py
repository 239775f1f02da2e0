import sys

from installing import ROOT

SKIPPING_TESTS = """
import pytest

def test_expected():
    pytest.skip("needs a GPU")

@pytest.mark.skip(reason="needs a browser")
def test_unexpected():
    pass
"""


def test_only_an_unexpected_skip_fails(python_site, tmp_path):
    (tmp_path / "test_functions.py").write_text(SKIPPING_TESTS)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent_package')")
    python_site.environment |= {
        "PYTHONPATH": str(ROOT / "tests/support/machines"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    arguments = ["-p", "skip_policy", "--allowed-skips", "GPU", "--continue-on-collection-errors"]
    output = python_site.run(sys.executable, "-m", "pytest", *arguments, succeeds=False).stdout
    assert "1 skipped, 2 errors" in output
    assert "Unexpected skip: Skipped: needs a browser" in output
