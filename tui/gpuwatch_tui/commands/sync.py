"""`gpuwatch sync [RUN]`: sends a recording to an experiment tracker, to the end of its job."""

import sys
from argparse import ArgumentParser, Namespace

from gpuwatch_tui.commands import options
from gpuwatch_tui.errors import UsageError
from gpuwatch_tui.outputs.printing import print_json, print_lines, unbroken
from gpuwatch_tui.outputs.progress import ProgressLine
from gpuwatch_tui.sources.journal.catalog import Catalog
from gpuwatch_tui.trackers import DEFAULT_TRACKER, TRACKERS
from gpuwatch_tui.trackers.tracker import UploadRequest, named
from gpuwatch_tui.trackers.upload import Upload
from gpuwatch_tui.units import printable

_LOOK_PERIOD_S = 0.1


def add_arguments(parser: ArgumentParser) -> None:
    options.add_run(parser)
    parser.add_argument(
        "--to", choices=TRACKERS, default=DEFAULT_TRACKER, help="the tracker (default: wandb)"
    )
    parser.add_argument(
        "--project",
        metavar="NAME",
        help="W&B's project or MLflow's experiment (default: the tracker's variable, or gpuwatch), "
        "or TensorBoard's folder (default: tensorboard)",
    )
    parser.add_argument(
        "--traces", action="store_true", help="send the profiler's traces too, as an artifact"
    )
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    named(arguments.to).check_project(arguments.project)
    catalog = Catalog()
    folder = catalog.find(arguments.run)
    entry = catalog.summary(folder) or catalog.open(str(folder))  # which raises, with the reason
    request = UploadRequest(arguments.to, str(folder), arguments.project, arguments.traces)
    upload = Upload(request)
    code = 0
    try:
        _report_progress(upload, entry.name)
    except KeyboardInterrupt:
        _say("Stopping, once what is at hand has been sent. Ctrl-C again does not wait.")
        upload.stop()
        upload.wait()
        code = 130
    status = upload.status
    if status.state == "unusable":
        raise UsageError(status.reason)
    if status.state == "failed":
        _say(status.sentence(entry.name))
        return 1
    if arguments.json:
        sent = {"id": status.run_id, "url": status.url, "folder": status.folder}
        recording = {"id": entry.id, "name": entry.name}
        print_json({"run": recording, arguments.to: sent, "rows": status.rows})
    else:
        print_lines(unbroken(status.sentence(entry.name)))
    return code


def _report_progress(upload: Upload, name: str) -> None:
    told = "connecting"
    with ProgressLine("Sending the recording") as progress:
        while not upload.wait(_LOOK_PERIOD_S):
            if (status := upload.status).state != told and not status.is_final:
                told = status.state
                progress.wipe()
                _say(status.sentence(name))
            if status.share_sent is None:
                progress.wipe()
            else:
                progress.show(status.share_sent)


def _say(sentence: str) -> None:
    print("\n".join(map(printable, unbroken(sentence))), file=sys.stderr)
