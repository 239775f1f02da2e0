"""Settles the options that an agent leaves open, before they are stored in its file."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.evaluation import Rules, check_view
from gridarena.evaluator.rollout.calibration import Calibration, calibrate, reformat_options_error
from gridarena.evaluator.rollout.collector import RolloutCollector
from gridarena.evaluator.sandbox.runner import wrap_policy
from gridarena.plugins.api import Policy
from gridarena.plugins.errors import OptionsNeeded
from gridarena.plugins.options import Options


def settle_options(policy: Policy, suites: Sequence[Suite], declared: Options, rules: Rules) -> Calibration:
    collector = RolloutCollector(wrap_policy(policy))
    try:
        calibration = calibrate(collector, [suite.task for suite in suites], declared, rules.assume)
    except OptionsNeeded as error:
        raise reformat_options_error(error, _format_keywords) from None
    check_view(calibration.options, rules)
    return calibration


def _format_keywords(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={json.dumps(value)}" for name, value in options.items())
