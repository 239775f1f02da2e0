"""Registers the task Chase-v0. Every command imports this module, so Minigrid waits until the task is made."""

import gridarena


def make(**arguments):
    from gridarena_chase.env import Chase

    return Chase(**arguments)


@gridarena.hookimpl
def register_environments():
    return [gridarena.EnvironmentSpec("Chase-v0", make)]
