import pytest
from typer.testing import CliRunner

from gridarena.cli import app


@pytest.fixture
def run_evaluate(monkeypatch):
    """A function that runs `gridarena evaluate` in this process, which has its sandbox ready, and returns stdout."""
    monkeypatch.setattr("gridarena.evaluator.sandbox.allow_pinning", lambda: None)

    def run_evaluate(*arguments):
        result = CliRunner().invoke(app, ["evaluate", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run_evaluate
