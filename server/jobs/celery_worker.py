"""With a broker, each worker is a Celery worker, and a Celery task acquires and executes each run.

A worker sends the tasks to its own queue: a shared queue would deliver them in arrival order, and to busy workers.
While the broker is unreachable, the worker executes runs without tasks.
"""

import logging
import ssl
import threading

from celery import Celery, bootsteps, signals
from kombu.exceptions import OperationalError
from redis import RedisError

from gridarena.server.jobs.worker import MAX_THREADS, Worker
from gridarena.server.storage.redis_notifications import TIMEOUTS

log = logging.getLogger("gridarena.worker")

TASK_NAME = "gridarena.play"


def create_celery_app(broker_url: str) -> Celery:
    app = Celery("gridarena", broker=broker_url, set_as_current=False)
    app.conf.update(
        broker_connection_max_retries=None,
        broker_transport_options={**TIMEOUTS, "max_retries": 0},
        task_ignore_result=True,
        task_publish_retry=False,
        # With a prefetch limit, an acknowledgement lost in a broker outage would block the consumer permanently.
        worker_prefetch_multiplier=0,
        # The tasks are acknowledged early, so this only silences a warning.
        worker_cancel_long_running_tasks_on_connection_loss=True,
        worker_redirect_stdouts=False,
    )
    if broker_url.startswith("rediss:"):  # Otherwise kombu accepts any certificate.
        app.conf.broker_use_ssl = {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True}
    return app


def run_celery_worker(worker: Worker, broker_url: str) -> None:
    """Run `worker` until SIGTERM, or `celery control shutdown`."""
    app, own_queue = create_celery_app(broker_url), f"gridarena.{worker.name}"
    app.set_default()  # The pool's threads look the task up in the default app.

    @app.task(name=TASK_NAME, shared=False)
    def execute_job() -> str:
        return worker.execute_next_job()

    def send_task() -> bool:
        try:
            execute_job.apply_async(queue=own_queue)
        except (OperationalError, RedisError) as error:
            log.warning("The broker is unreachable, so this run executes without a task: %s", error)
            return False
        return True

    class WorkerLoop(bootsteps.StartStopStep):
        requires = ("celery.worker.components:Pool",)
        thread = threading.Thread(target=worker.run_forever, daemon=True)

        def start(self, parent: object) -> None:
            self.thread.start()

        def close(self, parent: object) -> None:
            """Stop the jobs before the pool joins its tasks, which never end while they are paused."""
            worker.stop()
            if self.thread.is_alive():
                self.thread.join()

    worker.send_task = send_task
    app.steps["worker"].add(WorkerLoop)
    signals.setup_logging.connect(lambda **_: None, weak=False)  # With a listener, Celery configures no logging.
    app.Worker(
        hostname=f"gridarena@{worker.name}",
        queues=[own_queue],
        pool_cls="threads",
        concurrency=MAX_THREADS,
        quiet=True,
        without_gossip=True,
        without_mingle=True,
    ).start()
