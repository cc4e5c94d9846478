"""Writes small Kineto traces with invented GPU work. Times are microseconds."""

import json


class TraceBuilder:
    def __init__(self, steps=None, rank=None, device="Test GPU", capability=(9, 0)):
        card = {
            "id": 0,
            "name": device,
            "computeMajor": capability[0],
            "computeMinor": capability[1],
        }
        self.events = []
        self._trace = {"deviceProperties": [card], "distributedInfo": {"rank": rank}}
        self._trace |= {"gpuwatchSteps": steps, "traceEvents": self.events}

    def host(self, name, start, length, category="cpu_op", thread=1, **arguments):
        event = {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": thread}
        self.events.append(event | {"ts": start, "dur": length, "args": arguments})

    def launch(
        self, operator, at, kernel, start, length, category="kernel", size=None, **arguments
    ):
        correlation = len(self.events)
        self.host(operator, at, 4, **arguments)
        self.host("cudaLaunchKernel", at + 1, 2, "cuda_runtime", correlation=correlation)
        self.host(
            kernel,
            start,
            length,
            category,
            "stream 7",
            correlation=correlation,
            bytes=size,
            device=0,
        )

    def text(self):
        return json.dumps(self._trace, indent=1)

    def save(self, path):
        path.write_text(self.text())
        return path
