"""With this directory on PYTHONPATH, a worker starts its torch fork server on first use instead of at start-up."""

import sys

if "gridarena.server.ops.worker_process" in sys.orig_argv:
    from functools import partialmethod

    from gridarena.evaluator.sandbox import Sandbox

    Sandbox.warm_up = partialmethod(Sandbox.warm_up, "numpy")
