"""The run queue, its scheduler, and the workers that execute the runs."""
