import struct
import zlib

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwatch.publishing import thinning
from gpuwatch.records import frames
from gpuwatch.records.journal import JournalReader, first_and_last_frames
from gpuwatch.records.structs import End, ProbeOff
from gpuwatch_tui.diagnosis.verdict import judge_whole
from gpuwatch_tui.model.run import Run
from gpuwatch_tui.model.updates import RankNews
from gpuwatch_tui.outputs import objects
from gpuwatch_tui.sources.journal.catalog import Catalog
from support.recordings import Recording

FRAMES = [frames.Frame(n, n, [ProbeOff("probe", "x" * n)]) for n in range(1, 6)]
ENCODED = [frames.encode(frame) for frame in FRAMES]
WHOLE = b"".join(ENCODED)


def raw_frame(payload, version=1):
    checksum = zlib.crc32(bytes([version]) + payload)
    return frames.MAGIC + struct.pack("<BII", version, len(payload), checksum) + payload


def test_a_journal_cut_at_any_byte_gives_every_frame_before_the_cut(tmp_path):
    path = tmp_path / "cut"
    for cut in range(len(WHOLE) + 1):
        path.write_bytes(WHOLE[:cut])
        whole = FRAMES[: sum(len(b"".join(ENCODED[: n + 1])) <= cut for n in range(5))]
        reader = JournalReader(path)
        assert list(reader.new_frames()) == whole
        assert reader.damaged == 0
        assert first_and_last_frames(path) == whole[:1] + whole[-1:]


@given(st.lists(st.integers(0, len(WHOLE)), max_size=8))
def test_bytes_may_arrive_in_any_pieces(cuts):
    parser, edges = frames.FrameParser(), [0, *sorted(cuts), len(WHOLE)]
    pieces = [WHOLE[edges[n] : edges[n + 1]] for n in range(len(edges) - 1)]
    assert [frame for piece in pieces for frame in parser.feed(piece)] == FRAMES


def test_damage_to_any_byte_loses_only_that_frame():
    start = len(ENCODED[0])
    for at in range(start, start + len(ENCODED[1])):
        damaged = bytearray(WHOLE)
        damaged[at] ^= 0x40
        parser = frames.FrameParser()
        assert parser.feed(bytes(damaged)) == [FRAMES[0], *FRAMES[2:]]
        assert parser.damaged == 1


def test_damage_to_the_first_frame_loses_no_run(box):
    box.python("import gpuwatch; gpuwatch.watch(); gpuwatch.step(samples=3)")
    (journal,) = box.runs.glob("*/*.journal")
    whole = journal.read_bytes()
    for at in range(whole.index(frames.MAGIC, 1)):
        journal.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        (listed,) = Catalog(box.runs).entries()
        assert (listed.id, listed.state, listed.steps) == (journal.parent.name, "finished", 1)
    report = box.report()
    assert (report["samples"], report["notes"]) == (3, ["1 damaged part of the recording skipped"])


def test_records_and_fields_from_a_later_release_are_passed_over():
    longer = [4, *msgspec.structs.astuple(End("finished")), "extra"]
    payload = msgspec.msgpack.encode([1, 1, [[999, "new"], longer]])
    assert frames.FrameParser().feed(raw_frame(payload))[0].records == [End("finished")]


def test_a_newer_format_asks_for_an_upgrade(box):
    (box.runs / "abc").mkdir(parents=True)
    (box.runs / "abc/rank-0.journal").write_bytes(raw_frame(b"anything", version=2))
    for arguments in (["report"], ["report", "abc"], ["report", str(box.runs / "abc")]):
        result = box.gpuwatch(*arguments)
        assert (result.returncode, "upgrade gpuwatch" in result.stderr) == (2, True)


def report_of(*sources):
    run = Run("0123456789")
    for source in sources:
        for frame in source:
            run.apply(RankNews(0, frame))
    return objects.report(run, judge_whole(run))


@pytest.fixture(scope="module")
def recording():
    recording = Recording()
    return recording.train(
        20, lambda step: step % 300 or recording.pause("checkpoint", 900)
    ).finish()


@given(data=st.data())
def test_any_split_between_journal_and_socket_gives_the_same_state(recording, data):
    in_journal = data.draw(st.integers(0, len(recording.frames)))
    socket_from = data.draw(st.integers(0, in_journal))
    split = report_of(
        recording.frames[:in_journal], recording.frames[socket_from:], recording.frames
    )
    assert split == report_of(recording.frames)


def test_thinning_keeps_totals_exact_and_outliers_whole(recording):
    thinner = thinning.Thinner()
    for frame in recording.frames:
        thinner.add(frame.records)
    thin = [frames.Frame(1, len(recording.frames), thinner.take())]
    assert len(frames.encode(thin[0])) < sum(len(frames.encode(f)) for f in recording.frames) / 20
    full, thinned = report_of(recording.frames), report_of(thin)
    for key in ("steps", "samples", "time_s", "samples_per_s"):
        assert thinned[key] == full[key]
    assert thinned["step_s"]["max"] == full["step_s"]["max"] == 0.91


def test_a_year_of_frames_stays_within_the_budget():
    budget, written, seconds = 256 << 20, 0, 0
    while seconds < 365 * 86_400:
        period_s = thinning.period_s(written, budget) or 0.5
        written, seconds = written + 100 * 2000, seconds + 100 * period_s
    assert written < budget


def test_a_small_budget_thins_a_real_journal_and_loses_no_step(box):
    script = """
        import gpuwatch, time
        gpuwatch.watch()
        for _ in range(4):
            for _ in range(20_000):
                gpuwatch.step(samples=2)
            time.sleep(0.6)
    """
    assert box.python(script, GPUWATCH_JOURNAL_MIB="0.0001").returncode == 0
    report = box.report()
    assert (report["steps"], report["samples"]) == (80_000, 160_000)
    assert report["notes"] == ["Some steps were recorded in groups, so percentiles are estimates"]
    assert next(box.runs.glob("*/*.journal")).stat().st_size < 200_000
