"""A section whose cells say what goes wrong in them. It runs in the benchmark's own processes."""

import os
import time

from sections import Section


class Faulty(Section):
    patience = 20

    def measure(self, cell, bench):
        times = {}
        for name in [name for name in ("moefp8", "vllm") if name not in bench.barred]:
            bench.announce(name)
            if name == "vllm" and cell["model"].startswith("crash"):
                os._exit(7)
            if name == "vllm" and cell["model"] == "hang":
                time.sleep(600)
            times[name] = 1.0
        bench.announce(None)
        if cell["model"] == "raise":
            raise MemoryError("no room")
        errors = dict.fromkeys(times, 0.0) | dict.fromkeys(bench.barred, float("inf"))
        return {"us": times, "error": errors, "failure": bench.barred, "process": os.getpid()}

    def warm_ups(self, cells):
        return [((cell["model"],), 1) for cell in cells]

    def warm(self, path):
        with open(path, "x"):
            pass


SECTION = Faulty()
