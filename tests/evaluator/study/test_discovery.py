import pytest

from gridarena.evaluator.study.discovery import find_checkpoints, list_roles, plan_jobs
from gridarena.plugins.errors import OptionError

KEY, EMPTY = "MiniGrid-DoorKey-6x6-v0", "MiniGrid-Empty-5x5-v0"


def create_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def parse_paths(directory, *names):
    create_files(directory, names)
    paths, _ = find_checkpoints(directory, [KEY])
    return [(path.fields.algorithm, path.fields.run, path.env, path.fields.step) for path in paths]


def read_layout(directory, names, patterns=()):
    """Return each file's algorithm, run, step and role."""
    create_files(directory, names)
    paths, unmatched = find_checkpoints(directory, [KEY], patterns)
    return {row.file: row[1:] for row in list_roles(paths, unmatched, plan_jobs(paths, [KEY]), [KEY])}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (f"dqn/{KEY}/seed-0.safetensors", ("dqn", "seed-0", KEY, None)),
        (f"{KEY}/dqn/3.pt", ("dqn", "3", KEY, None)),
        ("dqn/doorkey-6x6/a.pt", ("dqn", "a", KEY, None)),
        ("dqn/Empty-5x5/a.pt", ("dqn", "a", EMPTY, None)),
        (f"dqn-v2_{EMPTY}_seed3.onnx", ("dqn-v2", "seed3", EMPTY, None)),
        ("ppo_7.zip", ("ppo", "7", None, None)),
        ("ppo.zip", ("ppo", "", None, None)),
        ("seed-4.zip", ("runs", "seed-4", None, None)),
        ("ppo_seed1/model.zip", ("ppo", "seed1", None, None)),
        ("ppo_64/seed1.zip", ("ppo_64", "seed1", None, None)),
        ("ppo/run2/rl_model_50000_steps.zip", ("ppo", "run2", None, 50_000)),
        ("ppo/seed0_step1000.pt", ("ppo", "seed0", None, 1000)),
        ("ppo/1/checkpoints/ckpt_200k.pt", ("ppo", "1", None, 200_000)),
        ("dqn_nstep3/1/best_model.zip", ("dqn_nstep3", "1", None, None)),
        ("dqn_3step/seed-1.pt", ("dqn_3step", "seed-1", None, None)),
    ],
)
def test_a_path_says_what_a_checkpoint_is(tmp_path, name, expected):
    assert parse_paths(tmp_path / "runs", name) == [expected]


def test_files_other_than_checkpoints_are_ignored(tmp_path):
    ignored_names = ["a.onnx.data", "a.onnx.csv", "vecnormalize.pkl", ".DS_Store", "events.out.tfevents.1", "notes.TXT"]
    assert (
        len(parse_paths(tmp_path, *(f"ppo/{KEY}/{name}" for name in ["a.onnx", *ignored_names]), "__MACOSX/ppo/a.onnx"))
        == 1
    )


SUPERSEDED, UNMATCHED = "not used: a final checkpoint replaces it", "not used: it matches no pattern"
LAYOUTS = {
    "a hyperparameter's directory": {
        "q/lr0.1/seed0.npy": ("q/lr0.1", "seed0", None, "final"),
        "q/lr0.1/seed1.npy": ("q/lr0.1", "seed1", None, "final"),
        "q/lr1e-3/seed0.npy": ("q/lr1e-3", "seed0", None, "final"),
    },
    "a hyperparameter in the file's name": {
        "q/eps0.1_seed0.npy": ("q/eps0.1", "seed0", None, "final"),
        "q/eps0.2_seed0.npy": ("q/eps0.2", "seed0", None, "final"),
    },
    "one variant": {
        "q/lr0.1/seed0.npy": ("q", "seed0", None, "final"),
        "q/lr0.1/seed1.npy": ("q", "seed1", None, "final"),
    },
    "episodes": {
        "q_seed0_ep100.npy": ("q", "seed0", 100, "curve"),
        "q_seed0_ep5000.npy": ("q", "seed0", 5000, "final"),
    },
    "epochs with steps": {
        "q/seed0/epoch=1-step=500.pt": ("q", "seed0", 500, "curve"),
        "q/seed0/epoch=2-step=1000.pt": ("q", "seed0", 1000, "final"),
    },
    "bare steps in a marked run": {
        "dqn/seed0/dqn_900.pt": ("dqn", "seed0", 900, "curve"),
        "dqn/seed0/model_1024.pt": ("dqn", "seed0", 1024, "final"),
    },
    "best and final": {
        "ppo/seed0/best_model.zip": ("ppo", "seed0", None, SUPERSEDED),
        "ppo/seed0/final_model.zip": ("ppo", "seed0", None, "final"),
        "ppo/seed1/best_model.zip": ("ppo", "seed1", None, "final"),
    },
    "best and final without a run": {
        "ppo/best_model.zip": ("ppo", "", None, SUPERSEDED),
        "ppo/model_last.zip": ("ppo", "", None, "final"),
    },
    "best and final before the run": {
        "ppo/best_model_seed0.zip": ("ppo", "seed0", None, SUPERSEDED),
        "ppo/final_model_seed0.zip": ("ppo", "seed0", None, "final"),
    },
    "two run markers": {
        "ppo/run1_seed42.zip": ("ppo", "run1_seed42", None, "final"),
        "ppo/run2_seed43.zip": ("ppo", "run2_seed43", None, "final"),
    },
    "an untrained checkpoint": {
        "q/seed0/init.npy": ("q", "seed0", 0, "curve"),
        "q/seed0/1.5M.npy": ("q", "seed0", 1_500_000, "final"),
        "q/seed0/steps_5e4.npy": ("q", "seed0", 50_000, "curve"),
    },
    "a hyperparameter after the run": {
        "q_seed0_eps01.npy": ("q/eps01", "seed0", None, "final"),
        "q_seed0_eps03.npy": ("q/eps03", "seed0", None, "final"),
    },
    "algorithms below the run": {
        "seed0/q_learning.npy": ("q_learning", "seed0", None, "final"),
        "seed0/sarsa.npy": ("sarsa", "seed0", None, "final"),
    },
    "a name prefix beside a final checkpoint": {
        "ppo/seed0/cartpole_5000_steps.zip": ("ppo", "seed0", 5000, "curve"),
        "ppo/seed0/model.zip": ("ppo", "seed0", None, "final"),
    },
    "timestamps": {
        "20260105-1230_q_seed0.npy": ("q", "seed0", None, "final"),
        "q/2026-01-06_seed1.npy": ("q", "seed1", None, "final"),
        "qSeed2_1767225600.npy": ("q", "Seed2", None, "final"),
    },
    "storage directories": {
        "checkpoints/ppo/seed0/rl_model_5000_steps.zip": ("ppo", "seed0", 5000, "curve"),
        "models/ppo/seed0.zip": ("ppo", "seed0", None, "final"),
        "final/ppo_seed1.zip": ("ppo", "seed1", None, "final"),
        "models/sarsa.npy": ("sarsa", "", None, "final"),
    },
    "n-step algorithms": {
        "dqn_3step_seed0.pt": ("dqn_3step", "seed0", None, "final"),
        "dqn_n_steps5_seed0.pt": ("dqn_n_steps5", "seed0", None, "final"),
        "dqn_seed0.pt": ("dqn", "seed0", None, "final"),
    },
    "steps in the algorithm's directory": {
        "q_100steps/seed0.pt": ("q_100steps", "seed0", None, "final"),
        "q_500steps/seed0.pt": ("q_500steps", "seed0", None, "final"),
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_read_as_its_author_means_it(tmp_path, name):
    assert read_layout(tmp_path, LAYOUTS[name]) == LAYOUTS[name]


@pytest.mark.parametrize(
    "names",
    [
        ["q/lr0.1/0.npy", "q/lr0.1/1.npy"],
        ["q_100.npy", "q_5000.npy"],
        ["q_ep100_seed0.npy", "q_ep5000_seed0.npy"],
        ["q/step-100/seed0.npy", "q/step-900/seed0.npy"],
        ["q_seed0_lr0.1.npy", "q_seed1_lr0.5.npy"],
        ["q_seed0_hidden_128.npy", "q_seed0_hidden_64.npy"],
        ["q/monday_seed0.npy", "q/tuesday_seed1.npy"],
        ["q/lr0.1.npy", "q/lr0.5.npy"],
        ["dqn/double.pt", "dqn/dueling.pt"],
        ["dqn_seed0_double.pt", "dqn_seed1_vanilla.pt"],
        ["dqn_seed0_buffer_10k.pt", "dqn_seed0_buffer_50k.pt"],
        ["dyna_seed0_planning_steps_5.npy", "dyna_seed0_planning_steps_50.npy"],
        ["q/seed0/best_0.74.npy", "q/seed1/final.npy"],
        ["DQN/seed0.pt", "dqn/seed1.pt"],
        ["q/seed0.onnx", "q/seed0.pt"],
    ],
    ids=lambda names: names[0],
)
def test_an_ambiguous_layout_is_rejected_with_two_of_its_files(tmp_path, names):
    with pytest.raises(OptionError, match=f"ambiguous: {names[0]} and {names[1]} .*--pattern"):
        read_layout(tmp_path, names)


def test_patterns_replace_the_conventions(tmp_path):
    expected = {
        "0/q_lr0.1_100_monday.npy": ("q/0.1", "0", 100, "curve"),
        "0/q_lr0.1_5k_tuesday.npy": ("q/0.1", "0", 5000, "final"),
        f"{KEY}/best/1.npy": ("best", "1", None, "final"),
        "q_lambda_1/best.npy": ("q_lambda", "1", None, SUPERSEDED),
        "q_lambda_1/last.npy": ("q_lambda", "1", None, "final"),
        "old.npy": ("", "", None, UNMATCHED),
    }
    patterns = ["{run}/{algorithm}_lr{algorithm}_{step}_*", "{task}/{algorithm}/{run}.npy", "{algorithm}_{run}/*"]
    assert read_layout(tmp_path, expected, patterns) == expected


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{algo}/{run}", "has {algo}. Its fields are"),
        ("{step}/{step}", "twice"),
        ("{run}", "No path in .* matches {run}. One is q/0.npy"),
        ("{task}/{run}", "{task} is 'q'"),
        ("{algorithm}/*{run}*", "splits q/10 as"),
        ("{algorithm}/*", "both stand for the end of one run"),
    ],
)
def test_a_wrong_pattern_is_rejected_with_its_cause(tmp_path, pattern, message):
    with pytest.raises(OptionError, match=message):
        read_layout(tmp_path, ["q/0.npy", "q/10.npy"], [pattern])
