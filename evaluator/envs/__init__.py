"""Tasks, suites and the batched environments that run them. Each subpackage is one family of tasks."""
