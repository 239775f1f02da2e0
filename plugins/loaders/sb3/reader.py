"""Loads a Stable-Baselines3 zip without that library. The pickles inside its JSON are parsed, never executed."""

import base64
import io
import json
import re
from typing import Any, NamedTuple

import numpy as np

from gridarena.plugins.api import Policy, Setup
from gridarena.plugins.checkpoint import Checkpoint, create_damaged_file_error
from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.loaders.archives import has_archive_members, open_archive
from gridarena.plugins.loaders.network import Signature
from gridarena.plugins.loaders.pickles import read_pickle, to_array
from gridarena.plugins.loaders.sb3.gymnasium_checks import SavedSpace, verify_gymnasium_model
from gridarena.plugins.loaders.sb3.minigrid_checks import (
    TrainingSpace,
    create_rebuild_error,
    declare_labels,
    find_candidate_options,
    mark_action_map_as_guess,
)
from gridarena.plugins.loaders.sb3.network import build_actor, create_export_error
from gridarena.plugins.loaders.sb3.normalisation import Statistics, TrainingRecord, read_statistics
from gridarena.plugins.loaders.torch.policy import TorchPolicy
from gridarena.plugins.loaders.torch.state_dicts import find_state_dicts, read_bytes
from gridarena.plugins.options import Options
from gridarena.plugins.transforms.layouts import get_layout

_DQN = "stable_baselines3.dqn.policies"
_SAC, _TD3 = "stable_baselines3.sac.policies", "stable_baselines3.td3.policies"
_OFF_POLICY = (_DQN, _SAC, _TD3)
_POLICIES = (*_OFF_POLICY, "stable_baselines3.common.policies", "sb3_contrib.common.recurrent.policies")
_EXPORTABLE_POLICIES = [f"sb3_contrib.{name}.policies" for name in ("qrdqn", "tqc", "crossq", "ars")]

_ACTIVATIONS = {"LeakyReLU": "leaky_relu"} | {
    name: name.lower()
    for name in ("ReLU", "ReLU6", "Tanh", "ELU", "GELU", "SiLU", "SELU", "Mish", "Sigmoid", "Softplus")
}


class _Inputs(NamedTuple):
    shape: tuple[int, ...]
    candidates: list[Options]
    guesses: list[str]


def recognise(checkpoint: Checkpoint) -> bool:
    return has_archive_members(checkpoint, "data", "policy.pth")


def load(checkpoint: Checkpoint, setup: Setup) -> Policy:
    archive = open_archive(checkpoint)
    if not archive or (directory := archive.find_directory("data", "policy.pth")) is None:
        raise CheckpointError(f"{checkpoint.name} is not a zip that Stable-Baselines3's model.save wrote.")
    try:
        data = json.loads(archive.read(f"{directory}data"))
        weights = find_state_dicts(read_bytes(checkpoint.name, archive.read(f"{directory}policy.pth")))[""]
        module, settings = data["policy_class"]["__module__"], data["policy_kwargs"]
        if module not in _POLICIES:
            known = "PPO, A2C, DQN, SAC, TD3, DDPG and RecurrentPPO"
            suffix = ".onnx" if module in _EXPORTABLE_POLICIES else ".bundle"
            raise create_export_error(f"the policy class in {module!s:.100}, where {known} are read", suffix)
        setup = declare_labels(setup, data["action_space"])
        record, statistics = _read_record(data, module), read_statistics(checkpoint)
        if statistics and (
            contradiction := statistics.find_contradiction(record, _get_shape(data["observation_space"]))
        ):
            raise _create_foreign_statistics_error(checkpoint, contradiction)
        if setup.spaces.has_grid_image:
            _verify_minigrid_statistics(checkpoint, data, record, statistics, setup)
            shape, candidates, guesses = _verify_minigrid_model(data, record, statistics, setup)
        else:
            shape, candidates, guesses = _verify_gymnasium_model(data, record, statistics, setup)
        activation = _get_class_name(settings.get("activation_fn", "ReLU" if module in _OFF_POLICY else "Tanh"))
        if activation not in _ACTIVATIONS:
            raise create_export_error(f"the activation {activation}")
        actor, steps = build_actor(
            weights,
            shape,
            setup,
            activation=setup.options.activation or _ACTIVATIONS[activation],
            normalisation=statistics.normalisation if statistics else None,
            custom_extractor=(extractor := _get_custom_extractor(settings)),
            scales_image=_is_image(data["observation_space"]) and bool(settings.get("normalize_images", True)),
            clip_mean=float(settings.get("clip_mean", 2.0)) if module == _SAC else 0.0,
        )
        # VecNormalize receives the task's own values, before they are cast to float32.
        dtype = np.dtype(np.float64 if setup.spaces.parts[0].dtype == "float64" else np.float32)
        states = [np.zeros(size, np.float32) for size in actor.state_sizes]
        policy = TorchPolicy(actor, Signature(dict.fromkeys(map(get_layout, candidates), shape), dtype, states), setup)
        action_count = setup.action_count if setup.spaces.has_array_actions else int(data["action_space"]["n"])
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, OverflowError) as error:
        raise create_damaged_file_error(checkpoint.name, "Stable-Baselines3 model") from error
    if extractor:
        # A zip holds a custom extractor's weights, and cannot prove what its forward does with them.
        candidates = list(map(Options(extractor="guide").with_defaults, candidates))
        policy.layers, guesses = steps, [*guesses, "extractor"]
    policy.set_candidates(candidates)
    policy.guesses = [*policy.guesses, *guesses]
    mark_action_map_as_guess(policy, action_count, setup)
    policy.scores = "values" if module == _DQN or setup.spaces.has_array_actions else "logits"
    return policy


def _verify_minigrid_model(
    data: dict[str, Any], record: TrainingRecord, statistics: Statistics | None, setup: Setup
) -> _Inputs:
    saved, (last, original) = data["observation_space"], record.get_first_rows()
    if statistics and statistics.normalisation:
        space = TrainingSpace(
            "Box", _get_shape(saved), original is not None and original.dtype == np.uint8, original, saved
        )
    else:
        space = TrainingSpace(
            _get_class_name(saved[":type:"]), _get_shape(saved), saved.get("dtype") == "uint8", last, saved
        )
    candidates, kind = find_candidate_options(space, setup), _get_class_name(data["action_space"][":type:"])
    if kind != "Discrete" or int(data["action_space"].get("start", 0)):
        raise create_rebuild_error(f"a {kind} action space that is not Minigrid's", setup)
    return _Inputs(space.shape, candidates, [])


def _verify_gymnasium_model(
    data: dict[str, Any], record: TrainingRecord, statistics: Statistics | None, setup: Setup
) -> _Inputs:
    observations, actions = (_read_space(data[key]) for key in ("observation_space", "action_space"))
    squashes = data["policy_class"]["__module__"] in (_SAC, _TD3) or bool(data["policy_kwargs"].get("squash_output"))
    candidates, lacks_statistics = verify_gymnasium_model(
        observations, actions, record, statistics, setup, squashes=squashes
    )
    if lacks_statistics:
        raise _create_missing_statistics_error(is_certain=False)
    return _Inputs(observations.shape, candidates, ["scale"] if lacks_statistics is None else [])


def _read_space(space: dict[str, Any]) -> SavedSpace:
    kind = _get_class_name(space[":type:"])
    if kind == "MultiDiscrete":
        return SavedSpace.from_counts(np.array(to_array(read_pickle(_decode_pickle(space)).state["nvec"]), np.int64))
    if kind == "MultiBinary":
        return SavedSpace(kind, _get_shape(space))
    if kind != "Box":
        shape = (int(space.get("n", 0)),) if kind == "Discrete" else ()
        return SavedSpace(kind, shape, start=int(space.get("start", 0)) if shape else 0)
    state = read_pickle(_decode_pickle(space)).state
    bounds = np.array([to_array(state[end]) for end in ("low", "high")], float).reshape(2, -1)
    return SavedSpace(kind, _get_shape(space), space["dtype"], bounds, is_from_gym="'gym." in space[":type:"])


def _verify_minigrid_statistics(
    checkpoint: Checkpoint, data: dict[str, Any], record: TrainingRecord, statistics: Statistics | None, setup: Setup
) -> None:
    """Reject a model that was, or may have been, trained on normalised observations and lacks their statistics."""
    is_dqn = data["policy_class"]["__module__"] == _DQN
    space, (last, original) = data["observation_space"], record.get_first_rows()
    normalisation = statistics.normalisation if statistics else None
    # VecNormalize gives an image the bounds at which it clips.
    is_normalised = space.get("low_repr") == "-10.0" or (
        last is not None and original is not None and last.min() < 0 <= original.min()
    )
    if normalisation and last is not None and last.min() >= 0:
        raise _create_foreign_statistics_error(checkpoint, "its last observation is not normalised")
    # Only VecNormalize and DQN store an original observation. Only the last one shows whether it was normalised.
    is_unknown = last is None and original is not None and not (is_dqn and _is_image(space))
    if (is_normalised and not normalisation) or (is_unknown and not statistics and not setup.options.scale):
        raise _create_missing_statistics_error(is_certain=is_normalised)


def _create_foreign_statistics_error(checkpoint: Checkpoint, contradiction: str) -> CheckpointError:
    return CheckpointError(
        f"{list(checkpoint.files)[1]} holds the VecNormalize statistics of another model than {checkpoint.name}: "
        f"{contradiction}. Save those of its training with model.get_vec_normalize_env().save(path). If it had none, "
        "give the model alone, in a directory of its own."
    )


def _create_missing_statistics_error(*, is_certain: bool) -> CheckpointError:
    alternatives = (
        " If another wrapper changed its observations, submit a .py agent that does that wrapper's work. If none did, "
        "give the option scale=1."
    )
    return CheckpointError(
        f"This Stable-Baselines3 model {'was' if is_certain else 'may have been'} trained with VecNormalize, whose "
        "running statistics are not in the zip. Give the vecnormalize.pkl that VecNormalize.save wrote together "
        "with it." + alternatives * (not is_certain)
    )


def _get_shape(space: dict[str, Any]) -> tuple[int, ...]:
    # Gym stored it as `shape` until 0.21.
    return tuple(map(int, space.get("_shape") or space.get("shape") or ()))[:8]


def _read_record(data: dict[str, Any], module: str) -> TrainingRecord:
    saved = (data.get(key) for key in ("_last_obs", "_last_original_obs"))
    last, original = (to_array(read_pickle(_decode_pickle(rows))) if rows else None for rows in saved)
    return TrainingRecord.from_attributes(data, last, original, is_off_policy=module in _OFF_POLICY)


def _decode_pickle(saved: dict[str, Any]) -> io.BytesIO:
    return io.BytesIO(base64.b64decode(saved[":serialized:"]))


def _get_custom_extractor(settings: dict[str, Any]) -> str | None:
    class_text = settings.get("features_extractor_class")
    return (
        None
        if not class_text or "'stable_baselines3.common.torch_layers." in class_text
        else _get_class_name(class_text)
    )


def _is_image(space: dict[str, Any]) -> bool:
    """Whether the library treats the space as an image, which it divides by 255."""
    bounds = [set(re.findall(r"\d+", str(space.get(bound)))) for bound in ("low", "high")]
    return len(_get_shape(space)) == 3 and space["dtype"] == "uint8" and bounds == [{"0"}, {"255"}]


def _get_class_name(text: str) -> str:
    return text.removesuffix("'>").rpartition(".")[2][:100]
