"""The advice in each rejection of an environment object is followed, and the result equals a plain loop."""

import gymnasium
from advice import CARTPOLE, SEEDS, choose_push, evaluate_episodes, expect_advice, run_push_episodes
from checkpoints import DOORKEY
from minigrid.wrappers import ViewSizeWrapper
from reference_loop import run_gymnasium_loop


class FixedSeed(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=1)


def test_environment_without_its_time_limit():
    with expect_advice("Give env= with its TimeLimit"):
        evaluate_episodes(choose_push, gymnasium.make(CARTPOLE).unwrapped)
    assert evaluate_episodes(choose_push, env_kwargs={"max_episode_steps": 500}) == run_push_episodes()


def test_wrappers_that_change_the_task():
    env = gymnasium.make(CARTPOLE)
    with expect_advice("a score is the return of the task itself"):
        evaluate_episodes(choose_push, gymnasium.wrappers.TransformReward(env, abs))
    with expect_advice("changes the seed, the options or the first steps"):
        evaluate_episodes(choose_push, FixedSeed(env))
    assert evaluate_episodes(choose_push, env) == run_push_episodes()


def test_view_of_another_size():
    def act(observation):
        return int(observation["image"].sum()) % 3

    with expect_advice("A view of another size is another task") as advice:
        evaluate_episodes(act, ViewSizeWrapper(gymnasium.make(DOORKEY), 5))
    env_kwargs = eval(f"dict({advice.find('with (.*) instead')}, max_steps=9)")
    expected = run_gymnasium_loop(lambda: gymnasium.make(DOORKEY, **env_kwargs), act, SEEDS)
    assert evaluate_episodes(act, gymnasium.make(DOORKEY, **env_kwargs)) == expected


def test_vector_environments():
    factories = [lambda steps=steps: gymnasium.make(CARTPOLE, max_episode_steps=steps) for steps in (500, 400)]
    with expect_advice("differ in their id, arguments or wrappers"):
        evaluate_episodes(choose_push, envs := gymnasium.vector.SyncVectorEnv(factories))
    with expect_advice("are not accessible"):
        evaluate_episodes(choose_push, gymnasium.make_vec(CARTPOLE, 2))
    assert evaluate_episodes(choose_push, envs.envs[0]) == run_push_episodes()


def test_wrapper_that_varies_actions():
    class Alternate(gymnasium.ActionWrapper):
        count = 0

        def action(self, action):
            self.count += 1
            return (action + self.count) % 3

    with expect_advice("for what the wrappers do"):
        evaluate_episodes(lambda _: 0, Alternate(gymnasium.make(DOORKEY)))
    arguments = {"preprocess": lambda observation: observation["image"], "stack": 2, "options": {"action_map": [2, 1]}}
    assert evaluate_episodes(lambda frames: 0, DOORKEY, **arguments) == run_gymnasium_loop(DOORKEY, lambda _: 2, SEEDS)


def test_agent_that_reads_the_position():
    with expect_advice("that image shows the grid with the agent on it") as advice:
        evaluate_episodes(lambda observation: observation["agent_pos"], DOORKEY)
    options = {"view": advice.find(r"view=(\w+)")}
    assert evaluate_episodes(
        lambda observation: int((observation["image"][..., 0] == 10).sum()), DOORKEY, options=options
    ) == run_gymnasium_loop(DOORKEY, lambda _: 1, SEEDS)


def test_wrapper_that_is_part_of_the_task():
    class Doubled(gymnasium.Wrapper):
        def step(self, action):
            observation, reward, *others = self.env.step(action)
            return observation, 2 * reward, *others

    def make_env():
        return Doubled(gymnasium.make(CARTPOLE))

    with expect_advice("give env= a function that makes the environment"):
        evaluate_episodes(choose_push, make_env())
    assert evaluate_episodes(choose_push, make_env) == run_gymnasium_loop(make_env, choose_push, SEEDS)
