"""Registers the hidden variant. The plugin registers no agents, so the sandbox can neither import nor read it."""

import gridarena


def make_env(**arguments):
    from gridarena_chase_exam.env import ChasePursuit

    return ChasePursuit(**arguments)


@gridarena.hookimpl
def register_environments():
    return [gridarena.EnvironmentSpec("ChasePursuit-v0", make_env)]
