"""A job with no torch that takes steps when told to."""

# Each line on its input asks for that many more steps of 4 samples; any other line is raised.
JOB = """
    import sys, time, gpuwatch
    gpuwatch.watch()
    def batches(count):
        for _ in range(count):
            time.sleep(0.01)
            yield [0] * 4
    for line in sys.stdin:
        for batch in gpuwatch.batches(batches(int(line))): gpuwatch.step()
"""


class Job:
    def __init__(self, box, name="train", steps=0, **variables):
        self.process = box.start_python(JOB, GPUWATCH_NAME=name, **variables)
        self.take(steps)

    def take(self, steps):
        print(steps, file=self.process.stdin, flush=True)

    def fail(self):
        self.take("no number")
        self.process.wait()

    def finish(self):
        self.process.stdin.close()
        self.process.stdin = None
        self.process.wait()
