"""What is predicted: the loss, the meaning of a model's outputs, and their scores."""

from hushtune.tasks.task import Task, make_task

__all__ = ["Task", "make_task"]
