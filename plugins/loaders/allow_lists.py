"""The names that loaders recognise: checkpoint entries that cannot change an action, and an author's methods.

Every entry is used by its loader, is on an allow-list, or is reported. A deny-list would miss the next name that
someone invents, and the result would be a wrong score.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from gridarena.plugins.loaders.pickles import OpaqueKey, PickledObject, is_pickled_module

_TRAINING_WORDS = re.compile(
    r"opt|optim|optimi[sz]ers?|adamw?|rmsprop|sgd|schedulers?|lr|learning|grad|gamma|discount|tau|alpha|entropy"
    r"|(time)?steps?|frames|epochs?|episodes?|iter(ation)?s?|updates?|generations?|time(stamp)?"
    r"|rewards?|returns?|scores?|loss(es)?|success(es)?|solved|lengths?|durations?|fitness|history|metrics"
    r"|eps|epsilons?|exploration|logstd|replay|buffer|memory|rng|random|seeds?"
)
"""The state of an optimiser, counters, metrics, exploration, the replay buffer and random number generators."""
_QUALIFIERS = re.compile(
    r"\d+|state|dict|actor|critic|policy|value|pi|q|v|model|net|best|last|final|current|global|total|all|running|mean"
    r"|avg|average|std|min|max|n|num|count|done|train|training|eval|test|ep|log|list|rate|per|scaler|torch|numpy|np"
    r"|python|cuda"
)
"""The other words that the name of an array, a container or an object may have."""
_SETTING_WORDS = re.compile(
    r"dims?|sizes?|shape|hidden|layers|units|n|num|batch|minibatch|coef|decay|momentum|betas?|lambda|gae|kl|cliprange"
    r"|freq|frequency|interval|every|warmup|capacity|dropout|noise|name|id|version|format|device|cuda|date|description"
    r"|notes?|author|algo|algorithm|agent|task|command|convention|path|dir|save|log|verbose|render|wandb|envid"
    r"|deterministic|adv|vloss|e|entity|track|video|upload"
    r"|dqn|ddqn|double|prioriti[sz]ed|useper"
)
"""Sizes that the weights imply, hyperparameters and labels. They are allowed for scalars alone."""
_CRITIC_WORDS = re.compile(r"critics?|value|vf?|qf|baseline|targ|target|tgt|old")
_COMPOUNDS = {
    r"^env$": "envid",
    r"^(use )?per$": "useper",
    r"(log|action) (std|var|sigma)": "logstd",
    r"^clip( range| ratio| param)?$": "cliprange",
}
_TABLE_NAME = re.compile(r"q(table|values?|vals|sa|dict|matrix|function)?[ab12]?|table|(state)?actionvalues?")
_MAX_ENTRIES, _MAX_DEPTH, _MAX_SCALARS = 64, 8, 64

CLEANRL_METHOD = "get_action_and_value"
_VERBS = ("", "get_", "select_", "choose_", "sample_", "take_", "pick_", "compute_", "predict_")
_ADJECTIVES = ("", "greedy_", "best_", "deterministic_", "eval_")
ACTION_METHODS = (
    *("act", "act_greedy", "act_greedily", "act_deterministic", "act_inference", "predict", "decide", "policy"),
    *map("".join, product(_VERBS, _ADJECTIVES, ("action", "actions"))),
    CLEANRL_METHOD,
)
_STATE_METHOD = re.compile(
    r"((get|on) )?(reset|clear|init|initial|initiali[sz]e|start|begin|new|zero)"
    r"( (initial|hidden|states?|memory|episode|rnn|lstm|gru|recurrent|history|frames|cell|carry|h|0))+"
)
"""Matches the words of a method that initialises an episode's state."""


class Entry(NamedTuple):
    path: str
    """The subscripts that lead to it, such as `['config']['obs_scale']`."""
    name: str
    value: Any


TRAILING_DATA = Entry("the data after the file's first object", "", None)
"""What a second `pickle.dump` or `numpy.save` appended to the same file."""


def find_unused_entries(contents: Any, used_ids: Collection[int] = (), root: str = "") -> list[Entry]:
    """Return the entries that are not on the allow-list. `used_ids` has the `id` of each value that is used."""
    unused, level, visited = [], [Entry(root, "", contents)], set(used_ids)
    for depth in range(_MAX_DEPTH + 1):
        next_level: list[Entry] = []
        for entry in level:
            if id(entry.value) in visited or is_allowed_entry(entry.name, entry.value):
                continue
            if depth < _MAX_DEPTH and (children := list(_iterate_children(entry))):
                visited.add(id(entry.value))
                next_level += children
            else:
                unused.append(entry)
            if len(unused) == _MAX_ENTRIES:
                return unused
        level = next_level
    return unused


def list_unused_paths(mapping: Mapping[Any, Any], used_keys: Collection[str] = ()) -> list[str]:
    """Return the paths of the entries of `mapping` that are neither in `used_keys` nor on the allow-list."""
    others = {key: value for key, value in mapping.items() if key not in used_keys}
    return [entry.path for entry in find_unused_entries(others)]


def format_path(parent: str, key: object) -> str:
    return f"{parent}[{key.kind if isinstance(key, OpaqueKey) else repr(key):.60}]"


def is_training_name(name: str) -> bool:
    """Whether a word of `name` refers to training or to a critic."""
    return any(_TRAINING_WORDS.fullmatch(word) or _CRITIC_WORDS.fullmatch(word) for word in split_words(name))


def is_table_name(name: str) -> bool:
    """Whether `name` is a usual one for a Q-table, such as `Q`, `q_values` or `table`."""
    return bool(_TABLE_NAME.fullmatch("".join(split_words(name))))


def split_words(name: str) -> list[str]:
    """Split snake_case, camelCase and dotted names into lower-case words."""
    text = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name[:200])).lower()
    for pattern, word in _COMPOUNDS.items():
        text = re.sub(pattern, word, text)
    return text.split()


def is_allowed_entry(name: str, value: Any) -> bool:
    is_empty = type(value) in (dict, list, tuple) and not value
    if value is None or value is False or is_empty or (isinstance(value, dict) and "param_groups" in value):
        return True
    words = split_words(name)
    is_for_training = any(map(_TRAINING_WORDS.fullmatch, words))
    if _is_setting(value):
        return is_for_training or any(map(_SETTING_WORDS.fullmatch, words))
    if _is_network(value):
        return any(map(_CRITIC_WORDS.fullmatch, words)) and words[:2] != ["actor", "critic"]
    return is_for_training and all(_TRAINING_WORDS.fullmatch(word) or _QUALIFIERS.fullmatch(word) for word in words)


def _is_setting(value: Any) -> bool:
    """Whether `value` is a scalar or a short sequence of them."""
    if isinstance(value, list | tuple):
        return len(value) <= _MAX_SCALARS and all(isinstance(item, int | float | str) for item in value)
    if isinstance(value, PickledObject):
        return value.name.endswith((".scalar", "torch.device", "torch.Size", "TorchVersion", "Path", ".datetime"))
    return isinstance(value, int | float | str)


def _is_network(value: Any) -> bool:
    """Whether `value` is a state dict or a pickled module."""
    has_weights = isinstance(value, dict) and any(str(key).rpartition(".")[2] == "weight" for key in value)
    return has_weights or is_pickled_module(value)


def _iterate_children(entry: Entry) -> Iterator[Entry]:
    """Yield a mapping's items, an object's attributes, or the items of a sequence that holds a mapping."""
    path, _, value = entry
    if isinstance(value, dict):
        for key, item in value.items():
            yield Entry(format_path(path, key), key if isinstance(key, str) else "", item)
    if isinstance(value, PickledObject) and isinstance(value.state, dict):
        for key, item in value.state.items():
            # torch sets `_metadata`, with each layer's version number, on every state dict.
            if key != "_metadata":
                yield Entry(f"{path}.{key!s:.60}", str(key), item)
    if isinstance(value, list | tuple) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield Entry(format_path(path, index), "", item)


def is_action_method_name(name: str) -> bool:
    return "_".join(split_words(name)) in ACTION_METHODS


def is_state_method_name(name: str) -> bool:
    return bool(_STATE_METHOD.fullmatch(" ".join(split_words(name))))
