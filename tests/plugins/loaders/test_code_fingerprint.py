import zipfile

import cloudpickle
import numpy as np
import pytest

from gridarena.plugins.checkpoint import Checkpoint
from gridarena.plugins.loaders.code_fingerprint import compute_code_fingerprint

SOURCE = """
import numpy as np

class Agent:
    def act(self, observation):
        image = observation["image"]
        return 2 if image[3, 5, 0] == 1 else np.argmax(image[2:5, 6, 0])
"""


@pytest.fixture
def fingerprint(tmp_path):
    def compute(files):
        with zipfile.ZipFile(path := tmp_path / "upload.zip", "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return compute_code_fingerprint(Checkpoint({path.name: path}, None))

    return compute


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("class Agent:", '# Mine.\nclass Agent:\n    """My own work."""', True),
        ("observation", "obs", True),
        ("np", "numpy", True),
        ("image =", "image: np.ndarray =", True),
        ("\n", "\r\n", True),
        ("[3, 5, 0]", "[3, 4, 0]", False),
        ("==", "!=", False),
    ],
)
def test_only_what_can_change_an_action_changes_the_digest(fingerprint, old, new, is_same):
    changed = fingerprint({"mine/player.py": SOURCE.replace(old, new), "mine/__init__.py": "", "README.md": "Mine"})
    assert (changed.digest == fingerprint({"agent.py": SOURCE}).digest) == is_same


def test_a_template_with_other_weights_has_another_digest(fingerprint):
    first, second = (fingerprint({"agent.py": SOURCE, "weights.bin": bytes([value]) * 2000}) for value in (1, 2))
    assert first.digest != second.digest
    assert fingerprint({"agent.py": SOURCE}).data_bytes < 200 < 2000 < first.data_bytes


def test_the_bytecode_in_a_pickle_is_not_counted_as_data(fingerprint):
    rule, weights = eval("lambda state: " + " + ".join(["abs(state)"] * 200)), np.ones(500)
    sizes = [fingerprint({"agent.pkl": cloudpickle.dumps(agent)}).data_bytes for agent in (rule, lambda _: weights)]
    assert sizes[0] < 100 < 4000 <= sizes[1]
