import base64
import io
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from faulty_planners import evaluate_planner, replace_action
from minigrid.core.actions import Actions
from PIL import Image

import gridarena


def parse_html(value):
    """Return the text and the images of the value's HTML."""
    page = ElementTree.fromstring(value._repr_html_())
    assert not list(page.iter("script"))
    images = [Image.open(io.BytesIO(base64.b64decode(img.get("src").partition(",")[2]))) for img in page.iter("img")]
    return " ".join(page.itertext()), images


def test_a_result_shows_every_section():
    result = replace(evaluate_planner(replace_action(Actions.toggle, Actions.done)), notes=["<b>Text & more"])
    text, (image,) = parse_html(result)
    for part in ("0.0000", "Returns", "never unlocked the door", "Its loop begins at step", "<b>Text & more"):
        assert part in text
    assert image.n_frames > 5
    assert parse_html(result.diagnosis)[0] in text


def test_results_show_every_task():
    results = gridarena.evaluate("dqn", ["MiniGrid-Empty-5x5-v0", "MiniGrid-DoorKey-6x6-v0"], range(10))
    text, images = parse_html(results)
    assert f"{results.mean_return:.4f}" in text
    assert len(images) == 2


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_other_tasks_use_their_own_renderer(env, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    env_kwargs = {"max_episode_steps": 20} | ({"success_threshold": 20} if env == "CartPole-v1" else {})
    text, (image,) = parse_html(gridarena.evaluate("random", env, range(3), env_kwargs=env_kwargs))
    assert ("won" in text) == (env == "CartPole-v1")
    assert image.n_frames > 5
