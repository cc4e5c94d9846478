"""Finds when Slurm will end the job."""

import os

from gpuwatch.records import variables
from gpuwatch.records.goals import Deadline
from gpuwatch.session.programs import output_of


def deadline() -> Deadline | None:
    if not (job := variables.text("SLURM_JOB_ID")).isdecimal():
        return None
    end = variables.text("SLURM_JOB_END_TIME")
    if not end:  # An older Slurm does not set it.
        command = ["squeue", "--noheader", "--jobs", job, "--format", "%e"]
        answer = output_of(command, os.environ | {"SLURM_TIME_FORMAT": "%s"})
        end = (answer or b"").decode(errors="replace").strip()
    return Deadline(int(end)) if end.isdecimal() and 0 < int(end) < 1e11 else None
