"""The entry point of one worker process: `python -m gridarena.server.ops.worker_process INDEX WORKER_COUNT`."""

import gc
import signal
import sys
from contextlib import nullcontext

from gridarena.evaluator.devices import has_gpu
from gridarena.evaluator.placement import assign_gpu
from gridarena.evaluator.sandbox import Sandbox, allow_pinning, get_unconfined_reason
from gridarena.server.jobs.worker import Worker
from gridarena.server.logs import configure_logging
from gridarena.server.ops.job_kinds import JOB_KINDS
from gridarena.server.settings import load_settings
from gridarena.server.storage.app_context import AppContext


def main(index: int, worker_count: int) -> None:
    gc.freeze()  # Exclude the imported modules from full collections, including the one at exit.
    configure_logging()
    allow_pinning()
    app_context = AppContext(load_settings(), durable=False)  # A run whose result is lost is executed again.
    app_context.clear_scratch()
    assign_gpu(app_context.settings.device, index)
    with nullcontext() if app_context.settings.trust_uploads and get_unconfined_reason() else Sandbox() as sandbox:
        worker = Worker(app_context, sandbox, index, worker_count, JOB_KINDS)
        signal.signal(signal.SIGTERM, lambda *_: worker.stop())
        if sandbox:
            sandbox.warm_up()
            if has_gpu():
                sandbox.warm_up("gpu")
        if app_context.settings.broker_url:
            from gridarena.server.jobs import celery_worker

            celery_worker.run_celery_worker(worker, app_context.settings.broker_url)
        else:
            worker.run_forever()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
