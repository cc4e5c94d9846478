"""What goes wrong in a job reaches its own W&B run, with no viewer looking."""

import pytest

from support.box import TORCH_PRELUDE, wait_for


@pytest.mark.system
def test_a_nan_a_leak_and_a_death_each_raise_one_alert(box, server):
    script = """
        import resource, wandb
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        told, files, optimizer, step = threading.Event(), [], sgd(), 0
        threading.Thread(target=lambda: (sys.stdin.readline(), told.set()), daemon=True).start()
        with wandb.init():
            began = time.monotonic()
            while not told.wait(0.01):
                step += 1
                train_on(torch.randn(8, 4) / (step < 30), torch.randn(8, 1), optimizer)
                while len(files) < min(900, 40 * (time.monotonic() - began)): files.append(os.dup(1))
            torch.empty(1 << 48)  # dies
    """
    job = box.start_python(script, prelude=TORCH_PRELUDE)
    wait_for(lambda: len(server.alerts) >= 2, "two alerts")
    job.communicate("\n")
    texts = {alert["title"]: alert["text"] for alert in server.alerts}
    assert len(texts) == len(server.alerts) == 3 and job.returncode == 1
    assert "since step 30" in texts["gpuwatch: NaN or infinity"]
    assert "gpuwatch: running out: Open file descriptors" in texts
    assert f"train.py:{box.line('# dies')}" in texts["gpuwatch: out of memory"]
