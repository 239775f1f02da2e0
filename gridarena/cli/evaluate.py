"""The commands that score checkpoints on this machine: `evaluate`, `study` and `compile`."""

import gc
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gridarena.cli import options
from gridarena.plugins.errors import GridArenaError, OptionError

if TYPE_CHECKING:
    from gridarena.evaluator.envs.suite import Suite
    from gridarena.evaluator.results.result import Result


def evaluate_checkpoints(
    checkpoints: Annotated[list[str], options.make_argument("CHECKPOINT|AGENT")],
    env: Annotated[list[str] | None, typer.Option(metavar="ID", help=f"{options.ENV_HELP} Repeatable.")] = None,
    env_arg: options.EnvArgs = None,
    seeds: Annotated[
        str | None,
        typer.Option(
            metavar="START:STOP", help="The seeds, a list such as 3,17, or all for an exact score. By default 0:200."
        ),
    ] = None,
    challenge: Annotated[
        str | None, typer.Option(metavar="SLUG", help="Take the tasks, seeds and rules from a server's challenge.")
    ] = None,
    server: options.Server = None,
    option: options.AgentOptions = None,
    agent: options.Reader = None,
    device: options.Device = "auto",
    gif: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the worst episode.")] = None,
    gif_seed: Annotated[int | None, typer.Option(metavar="SEED", help="Draw this seed's episode instead.")] = None,
    trust_code: options.TrustCode = False,
    as_json: options.AsJson = False,
) -> None:
    """Score checkpoints on this machine.

    Each is a file, or the name of an agent with shipped weights. Several are compared on the same seeds.
    """
    if challenge and (env or seeds or env_arg):
        raise OptionError("--challenge sets the task and the seeds, so leave out --env, --seeds and --env-arg.")
    if not challenge and not env:
        raise OptionError("Name the task with --env, such as --env MiniGrid-DoorKey-6x6-v0, or use --challenge.")
    if gif_seed is not None and not gif:
        raise OptionError("--gif-seed chooses the episode that --gif draws. Add --gif FILE.")
    if gif and len(checkpoints) > 1:
        raise OptionError("--gif draws one agent. Give one checkpoint.")
    if gif and len(env or ()) > 1:
        raise OptionError("--gif draws one task. Give one --env.")
    declared_options = options.parse_pairs(option, "--option")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads would spin on the sandbox's core.
    _start_sandbox(Path(checkpoints[0]))
    gc.set_threshold(200_000)  # Imports dominate this command's time, and create no garbage.

    from gridarena.cli import report
    from gridarena.evaluator.arguments import read_arguments
    from gridarena.evaluator.challenge import compute_leaderboard_score, load_challenge
    from gridarena.evaluator.evaluate import DEFAULT_SEEDS, evaluate_named, load_local_suites

    tasks, agent_config = read_arguments(env, options.parse_env_args(env_arg), declared_options)
    if challenge:
        from gridarena.client.session import open_client

        with open_client(server) as client:
            challenge_view = client.challenge(challenge)
        suites, rules = load_challenge(challenge_view)
    else:
        suites, rules = load_local_suites(tasks, options.parse_seeds(seeds) if seeds else DEFAULT_SEEDS)

    def score_checkpoint(name: str, suite: Suite) -> Result:
        with options.open_progress_bar() as update_progress:
            return evaluate_named(
                *(name, agent, agent_config.options, suite, rules),
                device=device,
                trust_code=trust_code,
                record_actions=bool(gif),
                progress=lambda done: update_progress(name, done, len(suite.seeds)),
            )

    results_by_name, errors = {}, {}
    for name in dict.fromkeys(checkpoints):
        try:
            results_by_name[name] = [score_checkpoint(name, suite) for suite in suites]
        except GridArenaError as error:
            report.print_agent_output(getattr(error, "output", ""))
            if len(checkpoints) == 1:
                raise
            errors[name] = str(error)

    leaderboard_scores = {
        name: compute_leaderboard_score(results, suites, rules) for name, results in results_by_name.items()
    }
    if as_json:
        records = {
            name: report.serialize_results(results, suites) | leaderboard_scores[name]
            for name, results in results_by_name.items()
        }
        records |= {name: {"error": message} for name, message in errors.items()}
        record_list = [{"checkpoint": name, **records[name]} for name in dict.fromkeys(checkpoints)]
        print(json.dumps(record_list if len(checkpoints) > 1 else records[checkpoints[0]]))
    elif len(checkpoints) == 1:
        report.print_results(checkpoints[0], results_by_name[checkpoints[0]], suites)
    elif results_by_name:
        report.print_comparison(results_by_name, suites)
        for note in rules.notes:
            print(f"Note: {note}")
    for name, score in leaderboard_scores.items():
        if score and not as_json and not all(metric.is_mean_return for metric in rules.ranking_metrics):
            low, high = score["score_ci95"]
            scope = "the open tasks" if rules.notes else "the board"
            print(f"Score of {name} on {scope}: {score['score']:.7f} (95% interval {low:.4f} to {high:.4f})")
    if gif:
        replay = results_by_name[checkpoints[0]][0].replay(gif_seed)
        replay.save_gif(gif)
        print(f"Drew {gif}. {replay}", file=sys.stderr)
    if errors:
        sys.exit("\n".join(f"Error: {name}: {message}" for name, message in errors.items()))


def _start_sandbox(path: Path) -> None:
    """Start the fork server early, so that it imports its runtime on another core while this process imports Numba."""
    from gridarena.evaluator.sandbox import allow_pinning, get_shared_sandbox
    from gridarena.plugins.checkpoint import rank_runtimes

    allow_pinning()
    if path.is_file():
        get_shared_sandbox().warm_up(rank_runtimes([path])[0])


def run_study(
    directory: Annotated[Path, options.make_argument("FOLDER")],
    env: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="A task. Repeatable. By default, those that the paths name.")
    ] = None,
    env_arg: options.EnvArgs = None,
    pattern: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="How paths are read, such as '{algorithm}/seed{run}_ep{step}'. Repeatable."),
    ] = None,
    seeds: Annotated[
        str, typer.Option(metavar="START:STOP|all", help="The episodes' seeds, or all for exact scores.")
    ] = "0:1000",
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="[ALGORITHM:]KEY=VALUE", help="How the files are run, such as ppo:scale=255. Repeatable."),
    ] = None,
    marks: Annotated[
        list[str] | None,
        typer.Option(metavar="ID=LOW:HIGH", help="The returns that count as 0 and as 1 on a task. Repeatable."),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write JSON, CSV, LaTeX and plots here.")] = None,
    device: options.Device = "auto",
    trust_code: options.TrustCode = False,
    as_json: options.AsJson = False,
) -> None:
    """Compare algorithms over several training runs and tasks.

    FOLDER is laid out as ALGORITHM/TASK/RUN, as `gridarena train --seeds` writes it. A run is a checkpoint, or a
    directory of checkpoints that are numbered by step.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads would spin on the sandbox's core.
    from gridarena.evaluator.study import scoring

    if out and out.expanduser().is_file():
        raise OptionError(f"--out must be a directory, and {out} is a file.")
    with options.open_progress_bar() as update_progress:
        study = scoring.study(
            directory,
            env,
            options.parse_seeds(seeds),
            pattern=pattern,
            env_kwargs=options.parse_env_args(env_arg),
            options=options.parse_pairs(option, "--option"),
            marks={task: _parse_marks(text) for task, text in options.parse_pairs(marks, "--marks").items()},
            device=device,
            trust_code=trust_code,
            progress=update_progress,
        )
    print(json.dumps(study.to_dict()) if as_json else study)
    errors = [f"Left out {subject}: {message}" for subject, message in study.problems]
    if out:
        try:
            print(f"Wrote {', '.join(path.name for path in study.save(out))} in {out}.", file=sys.stderr)
        except OSError as error:
            errors.append(f"Error: The study cannot be written to {out}: {error.strerror}.")
    if errors:
        sys.exit("\n".join(errors))


def _parse_marks(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        raise OptionError(f"--marks takes ID=LOW:HIGH, such as CartPole-v1=0:500, and {text!r} is not that.") from None
    return low, high


def compile_kernels() -> None:
    """Compile the kernels now.

    Otherwise the first evaluation does it. They are kept in your cache directory, or in GRIDARENA_CACHE.
    """
    from gridarena.evaluator import precompile
    from gridarena.evaluator.cache import get_cache_directory

    precompile.compile_kernels()
    print(f"The kernels are ready in {get_cache_directory()}.")
