"""ROCm's torch answers to `torch.cuda`, so the stand-in's device can stand for an AMD card."""

from support.amd import AmdMachine
from support.box import wait_for

SCRIPT = """
import time, torch, gpuwatch
gpuwatch.watch()
model = torch.nn.Linear(4, 1).to("cuda:1")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
while True:
    model(torch.ones(2, 4, device="cuda:1")).sum().backward(); optimizer.step(); time.sleep(0.05)
"""


def test_a_job_records_the_card_at_its_devices_address(box, gpu):
    gpu.needs_standin()
    gpu(gpus=2)
    amd = AmdMachine(box.folder / "machine")
    for number, bus in enumerate((0x10, 0x11, 0x12)):  # The stand-in's own begin at 0x10.
        amd.add_card(number, bus)
    amd.show_to(box)
    box.start_python(SCRIPT)
    box.wait_for_steps(20)
    found = wait_for(lambda: [g["uuid"] for g in box.report()["gpus"] if "AMD" in g["uuid"]])
    assert [uuid[-12:] for uuid in found] == ["0000:11:00.0"]
