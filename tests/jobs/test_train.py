import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from builders import (
    PLAIN,
    TINY,
    as_flags,
    command,
    flip_byte,
    put,
    read_index,
    snapshot,
    undecodable_jpeg,
    write_scenes,
)
from labelmill import jobs
from labelmill.jobs import UserError
from labelmill.pipeline.learner import Learner
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

CURVE = Path(__file__).with_name("loss_curve.json")


def metrics(run, kind="train"):
    return pq.read_table(run / "metrics" / kind).to_pydict()


def last_checkpoint(run):
    return load_file(max((run / "checkpoints").glob("*.safetensors")))


def stop_at(monkeypatch, stop):
    step = Learner.step

    def stopping(self, number, batch):
        if number == stop:
            monkeypatch.undo()
            raise RuntimeError("power cut")
        return step(self, number, batch)

    monkeypatch.setattr(Learner, "step", stopping)
    return pytest.raises(RuntimeError, match="power cut")


def test_it_learns_and_keeps_the_better_model(run):
    summary, scores = jobs.inspect(run, verify=True), metrics(run, "val")
    assert summary["miou"] == max(scores["miou"]) > 70
    assert scores["step"] == [20, 20, 40, 40, 60, 60]
    assert set(scores["role"]) == {"student", "teacher"}
    assert scores["images"] == [7] * 6
    assert jobs.inspect(run / "last.safetensors")["score"] == max(scores["miou"][-2:])
    assert [file.name for file in sorted((run / "checkpoints").iterdir())] == [
        "000000040.safetensors",
        "000000060.safetensors",
    ]


def test_metrics_are_in_parquet_and_tensorboard(run):
    rows, board = metrics(run), EventAccumulator(str(run / "tensorboard")).Reload()
    assert rows["step"] == list(range(1, 61))
    assert rows["kept"][:30] == [None] * 30
    assert all(0 < kept <= 1 for kept in rows["kept"][30:])
    assert all(waited >= 0 for waited in rows["data_seconds"])
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(rows["loss"])
    assert len(board.Scalars("val_teacher/miou")) == 3


@pytest.mark.parametrize("method", ["unimatch-v2", "fixmatch", "supervised"])
def test_stored_loss_curve(sets, tmp_path, method):
    """After a deliberate change to the arithmetic, run this with LABELMILL_RECORD=1."""
    settings = TINY | PLAIN | {"method": method, "burn_in": 3, "lr": 5e-5, "threshold": 0}
    jobs.train(labeled=sets.labeled, unlabeled=sets.pool, out=tmp_path, steps=10, settings=settings)
    curves, losses = json.loads(CURVE.read_text()), metrics(tmp_path)["loss"]
    if os.environ.get("LABELMILL_RECORD"):
        CURVE.write_text(json.dumps(curves | {method: [round(loss, 5) for loss in losses]}, indent=1) + "\n")
    assert losses == pytest.approx(curves[method], rel=2e-3)


def test_a_weights_file_alone_repeats_the_logged_score(run, sets, tmp_path):
    alone = shutil.copy(run / "best.safetensors", tmp_path / "model.safetensors")
    result = jobs.eval(alone, sets.val, settings={"precision": "fp32"})
    assert result["miou"] == pytest.approx(jobs.inspect(run)["miou"], abs=1e-9)
    assert [row["class"] for row in result["classes"]] == ["ground", "box", "bar"]
    assert result["images"] == 7


def test_default_precision_repeats_the_logged_score_too(sets, tmp_path):
    logged = jobs.train(**sets.inputs, out=tmp_path, steps=12, settings=TINY | {"precision": "auto"})
    assert jobs.eval(tmp_path, sets.val)["miou"] == pytest.approx(logged["miou"], abs=1e-9)


def test_killed_and_run_again_reaches_identical_weights(run, sets, tmp_path):
    settings = TINY | {"validate_every": 20, "checkpoint_every": 11}
    process = subprocess.Popen(command("train", *sets.flags, "--out", tmp_path, "--steps", 60, *as_flags(settings)))
    while not (tmp_path / "state.json").exists():
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGKILL)
    process.wait()

    result = jobs.train(**sets.inputs, out=tmp_path, steps=60, settings=settings | {"checkpoint_every": 25})
    assert 11 <= result["resumed_from"] < 60
    torch.testing.assert_close(last_checkpoint(tmp_path), last_checkpoint(run), rtol=0, atol=0)
    assert (tmp_path / "best.safetensors").read_bytes() == (run / "best.safetensors").read_bytes()
    assert metrics(tmp_path)["loss"] == metrics(run)["loss"]


def test_a_damaged_checkpoint_falls_back_to_the_one_before(run, sets, tmp_path, monkeypatch):
    options = sets.inputs | {"out": tmp_path, "steps": 60, "settings": TINY | {"validate_every": 20}}
    with stop_at(monkeypatch, 45):
        jobs.train(**options)
    flip_byte(tmp_path / "checkpoints/000000040.safetensors", -100)
    with pytest.raises(UserError, match="000000040"):
        jobs.inspect(tmp_path, verify=True)
    assert jobs.train(**options)["resumed_from"] == 20
    torch.testing.assert_close(last_checkpoint(tmp_path), last_checkpoint(run), rtol=0, atol=0)
    assert metrics(tmp_path)["step"] == list(range(1, 61))


def test_checkpoints_by_time(sets, tmp_path, monkeypatch):
    with stop_at(monkeypatch, 3):
        jobs.train(labeled=sets.labeled, out=tmp_path, steps=9, settings=TINY | {"checkpoint_minutes": 1e-9})
    assert jobs.inspect(tmp_path)["steps"] == 3


def test_a_finished_run_is_left_alone_and_a_different_one_refused(run, sets, tmp_path):
    before, options = snapshot(run), sets.inputs | {"out": run, "steps": 60, "settings": TINY}
    moved = shutil.copytree(sets.pool, tmp_path / "moved")
    assert jobs.train(**options | {"unlabeled": moved})["resumed_from"] == 60
    for change, named in [
        ({"settings": TINY | {"seed": 1}}, "seed was 0 and is now 1"),
        ({"steps": 70}, "steps was 60 and is now 70"),
        ({"unlabeled": [sets.pool, sets.val]}, "--unlabeled was"),
        ({"labeled": sets.val}, "--labeled was 6 images"),
    ]:
        with pytest.raises(UserError, match=named):
            jobs.train(**options | change)
    assert snapshot(run) == before


def test_a_refused_or_empty_run_leaves_no_claim(sets, tmp_path, monkeypatch):
    out = tmp_path / "run"
    with pytest.raises(UserError, match="batch=6"):
        jobs.train(**sets.inputs, out=out, workers=3, settings=TINY)
    assert not out.exists()
    with stop_at(monkeypatch, 1):
        jobs.train(**sets.inputs, out=out, steps=50, settings=TINY)
    assert jobs.train(**sets.inputs, out=out, steps=2, settings=TINY | {"seed": 5})["steps"] == 2


def test_other_files_are_never_taken_over(sets, tmp_path):
    put(tmp_path / "best.safetensors", "mine")
    with pytest.raises(UserError, match="already holds other files"):
        jobs.train(**sets.inputs, out=tmp_path, steps=1, settings=TINY)


def test_distinct_images_seen_are_reported_and_pools_are_weighted(sets, tmp_path):
    settings = TINY | {"burn_in": 0, "pool_weights": "1,3"}
    result = jobs.train(labeled=sets.labeled, unlabeled=[sets.pool, sets.val], out=tmp_path, steps=4, settings=settings)
    assert result["labeled_images"] == {"seen": 6, "of": 6}
    assert result["unlabeled_images"] == {"seen": 4 + 7, "of": 24}


def test_the_kept_share_is_logged_and_a_stretch_at_zero_explained(sets, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("labelmill.jobs.console.PLAIN_SECONDS", 0)
    jobs.train(**sets.inputs, out=tmp_path, steps=8, settings=TINY | {"burn_in": 0, "threshold": 1, "lr": 1e-6})
    log = capsys.readouterr().err
    assert log.count("kept 0%") == 8
    assert "no label reaches threshold=1" in log


def test_corrupt_samples_are_replaced_and_listed_until_there_are_too_many(sets, tmp_path):
    write_scenes(tmp_path, 19)
    put(tmp_path / "pictures/broken.jpg", undecodable_jpeg())
    assert jobs.pack(tmp_path / "pictures", tmp_path / "pool")["images"] == 20
    flip_byte(tmp_path / "pool/shards/000000.tar", read_index(tmp_path / "pool")[3]["image_offset"] + 700)
    options = {"labeled": sets.labeled, "unlabeled": tmp_path / "pool", "steps": 6, "settings": TINY | {"burn_in": 0}}

    first, _ = (jobs.train(**options, out=tmp_path / name) for name in ("first", "second"))
    reasons = {row["name"].split()[0]: row["reason"] for row in first["skipped_images"]}
    assert reasons.keys() == {"broken.jpg", "003.jpg"}
    assert "checksum" in reasons["003.jpg"]
    assert metrics(tmp_path / "first")["loss"] == metrics(tmp_path / "second")["loss"]
    with pytest.raises(UserError, match="max_bad"):
        jobs.train(**options | {"settings": options["settings"] | {"max_bad": 0}}, out=tmp_path / "strict")


def test_data_sets_that_do_not_fit_are_refused(sets, tmp_path):
    options = write_scenes(tmp_path, 2)
    jobs.pack(tmp_path / "pictures", tmp_path / "other", **options | {"classes": put(tmp_path / "c.txt", "x\ny\nz")})
    for change, message in [
        ({"labeled": sets.pool}, "has no labels"),
        ({"val": sets.pool}, "no labels to score"),
        ({"val": tmp_path / "other"}, "same --classes"),
        ({"unlabeled": tmp_path / "pictures"}, "labelmill pack"),
        ({"unlabeled": [], "settings": {"method": "fixmatch"}}, "needs a pool"),
        ({"settings": TINY | {"pool_weights": [1, 2]}}, "2 numbers for 1 pools"),
    ]:
        with pytest.raises(UserError, match=message):
            jobs.train(**sets.inputs | {"out": tmp_path / "run", "settings": TINY} | change)
    assert not (tmp_path / "run").exists()


def test_validation_images_are_never_trained_on(sets, tmp_path, capsys, monkeypatch):
    write_scenes(tmp_path, 3, first=300)
    for number in (0, 3, 6):
        shutil.copy(sets.val.parent / f"c/pictures/20{number}.jpg", tmp_path / f"pictures/{number}-copy.jpg")
    jobs.pack(tmp_path / "pictures", tmp_path / "pool")
    drawn, step = set(), Learner.step
    monkeypatch.setattr(Learner, "step", lambda self, n, batch: (drawn.update(batch.samples), step(self, n, batch))[1])
    result = jobs.train(**sets.inputs | {"unlabeled": tmp_path / "pool"}, out=tmp_path / "run", steps=6, settings=TINY)
    names = [row["name"] for row in read_index(tmp_path / "pool")]
    assert {names[row] for stream, _, row in drawn if stream} == {"300.jpg", "301.jpg", "302.jpg"}
    assert result["unlabeled_images"] == {"seen": 3, "of": 6, "held_out": 3}
    jobs.train(**sets.inputs | {"unlabeled": sets.val}, out=tmp_path / "same", steps=1, settings=TINY)
    assert "All 7 images of" in capsys.readouterr().err


def test_a_run_that_validates_on_its_labels_vouches_for_no_accuracy(sets, tmp_path):
    result = jobs.train(labeled=sets.val, val=sets.val, out=tmp_path / "run", steps=2, settings=TINY)
    assert result["validated_on"] == "training images"
    jobs.label(tmp_path / "run", sets.pool, tmp_path / "labels")
    assert "without results on a held-out" in jobs.stats(tmp_path / "labels")["caveats"][0]
    assert "its own training images" in str(jobs.report(tmp_path / "run")["findings"])


def test_a_reencoded_validation_image_among_the_labels_is_named(sets, tmp_path):
    options = write_scenes(tmp_path, 6, first=200)  # the first is also the validation set's
    for file in (tmp_path / "pictures").iterdir():
        file.write_bytes(file.read_bytes() + b"\0")
    jobs.pack(tmp_path / "pictures", tmp_path / "set", **options)
    jobs.train(labeled=tmp_path / "set", val=sets.val, out=tmp_path / "run", steps=2, settings=TINY)
    jobs.label(tmp_path / "run", sets.pool, tmp_path / "labels")
    assert "nearly repeat labelled images" in str(jobs.stats(tmp_path / "labels", similar=True)["caveats"])
