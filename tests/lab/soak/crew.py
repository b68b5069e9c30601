"""Jobs that go on side by side."""

import contextlib
import http.client
import threading
from concurrent.futures import ThreadPoolExecutor

from collector.client import ClientError

# What kubectl, HTTP and gRPC raise during a fault. The checks notice a job that never got through.
OUTAGE = (AssertionError, OSError, http.client.HTTPException, ClientError)


@contextlib.contextmanager
def side_by_side(*jobs):
    """Each job gets an event that tells it to return. What one raises is raised at the end."""
    stop = threading.Event()
    with ThreadPoolExecutor(len(jobs)) as pool:
        futures = [pool.submit(job, stop) for job in jobs]
        try:
            yield futures
        finally:
            stop.set()
    for future in futures:
        future.result()


def every(seconds, step):
    def job(stop):
        while not stop.is_set():
            with contextlib.suppress(*OUTAGE):
                step()
            stop.wait(seconds)

    return job
