"""`cgpulse controller`, for which a minute of usage passes from each pass to the next, however short the interval."""

import itertools
import time

from collector.cli.controller import command
from collector.controller.rightsizing.leader import Leader

if __name__ == "__main__":
    minutes, make_pass = itertools.count(time.time(), 60), Leader._pass
    Leader._pass = lambda leader, _: make_pass(leader, next(minutes))
    command()
