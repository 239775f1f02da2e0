"""`gridarena train`: runs any plugin's trainer."""

from pathlib import Path
from typing import Annotated

import typer

from gridarena.cli.options import ENV_HELP, Device, EnvArgs, make_argument, parse_env_args, parse_pairs, parse_seeds
from gridarena.plugins.errors import OptionError


def train_agent(
    agent: Annotated[str, make_argument("AGENT")],
    env: Annotated[str, typer.Option(metavar="ID", help=ENV_HELP)],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The best checkpoint. With --seeds, a directory.")],
    env_arg: EnvArgs = None,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**63 - 1, metavar="N", help="The training's random seed. By default 0.")
    ] = None,
    seeds: Annotated[
        str | None, typer.Option(metavar="START:STOP", help="Train once for each seed, for gridarena study.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="With --seeds, the algorithm's name in the study.")
    ] = None,
    device: Device = "auto",
    core: Annotated[str | None, typer.Option(metavar="NAME", help="For lstm: lstm, gru, rnn or attention.")] = None,
    preset: Annotated[
        str | None, typer.Option(metavar="NAME", help="A set of settings: course for dqn, memory or reading for lstm.")
    ] = None,
    setting: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A hyperparameter. Repeatable.")
    ] = None,
) -> None:
    """Train an agent.

    AGENT is dqn, tabular, lstm or a plugin's own. After an interrupt, the same command goes on where it stopped.
    """
    from gridarena.cli.trainer import run_trainer, train_each_seed
    from gridarena.plugins.hooks import Training
    from gridarena.plugins.registry import get_registry

    if seeds is not None and seed is not None:
        raise OptionError("Give --seed for one training or --seeds for several, not both.")
    if name is not None and seeds is None:
        raise OptionError("--name names the runs of --seeds. A single training is named by --out.")
    spec = get_registry().get_agent(agent)
    if not spec.train:
        trainable = ", ".join(sorted(other.name for other in get_registry().agents.values() if other.train))
        raise OptionError(f"The agent {agent} has no trainer. These have one: {trainable}.")
    shorthands = [f"{key}={value}" for key, value in (("core", core), ("preset", preset)) if value]
    settings, env_kwargs = parse_pairs([*shorthands, *(setting or [])], "--set"), parse_env_args(env_arg)
    out = out.expanduser()
    training = Training(env, seed or 0, out, device, env_kwargs, settings)
    try:
        if seeds is not None:
            train_each_seed(spec, training, parse_seeds(seeds), name)
        elif out.exists() and not out.is_file():
            raise OptionError(f"--out must be a file, such as {agent}.safetensors, and {out} is not.")
        else:
            out.parent.mkdir(parents=True, exist_ok=True)
            run_trainer(spec, training)
    except MemoryError as error:
        raise OptionError("The training does not fit in memory. Choose smaller sizes with --set.") from error
    except OSError as error:
        raise OptionError(f"Training cannot write its files beside {out}: {error}. Choose another --out.") from error
