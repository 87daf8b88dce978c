"""What a model is trained for and scored by. The server uses this without torch."""

import copy

from unbitrium_flwr.training.imports import import_function
from unbitrium_flwr.training.tasks.task import Classification, Regression, Task

__all__ = ["TASKS", "Classification", "Regression", "Task", "build_task"]

TASKS: dict[str, type[Task]] = {"classification": Classification, "regression": Regression}


def build_task(name: str, code_dir: str = "") -> Task:
    """Build a task by name, or the user's `module:name`."""
    made = TASKS[name] if name in TASKS else import_function(name, code_dir)
    task = made if isinstance(made, Task) else made()
    if not isinstance(task, Task):
        raise ValueError(
            f"{name} must be a unbitrium_flwr.training.Task, not a {type(task).__name__}"
        )
    return copy.copy(task)
