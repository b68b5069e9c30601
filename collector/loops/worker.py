"""Blocking calls off the event loop. Unlike an executor's threads, these cannot hold up the exit."""

import asyncio
import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """Makes its calls in order."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        """A job that is cancelled before its turn is left out."""
        result: Future[T] = Future()
        self._jobs.put((job, result))
        return asyncio.wrap_future(result)

    def stop(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        while _do(self._jobs.get()):  # In a call of its own, so that no result is held while it waits.
            pass


def _do(task: tuple[Callable[[], Any], Future[Any]] | None) -> bool:
    if task and task[1].set_running_or_notify_cancel():
        job, result = task
        try:
            result.set_result(job())
        except Exception as error:
            result.set_exception(error)
    return task is not None


class Unwaited(ThreadPoolExecutor):
    """A thread for each call, since they are rare. asyncio takes no other base class."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        result: Future[T] = Future()
        threading.Thread(target=_do, args=[(functools.partial(fn, *args, **kwargs), result)], daemon=True).start()
        return result
