"""Baselines, frozen teachers and offline self-training."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from builders import PLAIN, TINY, as_flags, put, read_index, run_cli, snapshot, stored_planes, write_scenes
from labelmill import jobs
from labelmill.jobs import UserError
from labelmill.pipeline.learner import Learner

FP32 = {"settings": {"precision": "fp32"}}


def names(dataset):
    return [row["name"] for row in read_index(dataset)]


def test_the_probe_alone_is_far_ahead_of_a_cold_start(sets, tmp_path):
    warm, cold = (
        jobs.train(**sets.inputs, out=tmp_path / str(probe), steps=1, settings=TINY | {"probe": probe})["miou"]
        for probe in (True, False)
    )
    assert warm > cold + 15


def test_a_baseline_is_the_same_run_without_the_pool(sets, tmp_path):
    jobs.train(**sets.inputs, out=tmp_path / "run", steps=8, settings=TINY)
    printed = run_cli("train", *sets.flags, "--out", tmp_path / "run", "--steps=8", "--baseline", *as_flags(TINY))
    assert "gain" in printed.stdout
    alone = jobs.train(labeled=sets.labeled, val=sets.val, out=tmp_path / "alone", steps=8, settings=TINY)
    result = jobs.inspect(tmp_path / "run")
    assert result["baseline_miou"] == pytest.approx({"best": alone["miou"], "last": alone["miou"]})
    assert result["gain"] == pytest.approx(dict.fromkeys(("best", "last"), result["miou"] - alone["miou"]))
    with pytest.raises(UserError, match="--val"):
        jobs.train(labeled=sets.labeled, unlabeled=sets.pool, out=tmp_path / "no", baseline=True)


@pytest.mark.parametrize("how", ["online", "stored"])
def test_a_trained_model_teaches_what_the_labels_do_not_show(run, labels, sets, tmp_path, how):
    """The student's own masks have lost the class `bar`."""
    options = write_scenes(tmp_path, 6)
    jobs.pack(tmp_path / "pictures", tmp_path / "blind", **options, ignore=["2"])
    source = {"unlabeled": sets.pool, "teacher": run} if how == "online" else {"unlabeled": labels}
    common = {"labeled": tmp_path / "blind", "val": sets.val, "steps": 200, "settings": TINY | PLAIN}
    taught, alone = jobs.train(**common, **source, out=tmp_path / "run"), jobs.train(**common, out=tmp_path / "alone")
    assert taught["method"] == ("unimatch-v2" if how == "online" else "self-training")
    assert taught["classes"][2]["iou"] > 30 > alone["classes"][2]["iou"]


def test_stored_confidences_decide_what_is_kept(run, labels, sets, tmp_path):
    jobs.label(run, sets.pool, tmp_path / "small", settings={"confidence_scale": 0.5, "precision": "fp32"})
    cut = np.median(np.concatenate([plane.ravel() for plane in stored_planes(labels, "confidence").values()])) // 1
    for pool, threshold, expected in ((labels, 0, 1), (labels, cut / 100, 0.5), (tmp_path / "small", cut / 100, 0.5)):
        out = tmp_path / f"{pool.name}-{threshold}"
        jobs.train(labeled=sets.labeled, unlabeled=pool, out=out, steps=6, settings=TINY | {"threshold": threshold})
        assert pq.read_table(out / "metrics/train")["kept"].to_numpy().mean() == pytest.approx(expected, abs=0.2)


def test_teachers_that_do_not_fit_are_refused(run, labels, sets, tmp_path):
    options = write_scenes(tmp_path, 2) | {"classes": put(tmp_path / "c.txt", "x\ny\nz")}
    jobs.pack(tmp_path / "pictures", tmp_path / "other", **options)
    jobs.label(run, sets.pool, tmp_path / "bare", settings={"confidence_scale": 0})
    for change, message in [
        ({"teacher": labels}, "give them as --unlabeled"),
        ({"teacher": run, "unlabeled": []}, "Give --unlabeled"),
        ({"teacher": run, "labeled": tmp_path / "other"}, "must be the same"),
        ({"unlabeled": labels, "labeled": tmp_path / "other"}, "must be the same"),
        ({"unlabeled": tmp_path / "bare"}, "needs confidence maps"),
        ({"settings": {"method": "self-training"}}, "has none"),
        ({"rounds": 0}, "1 or more"),
        ({"stable": 50}, "between 0 and 1"),
        ({"rounds": 1, "teacher": run}, "its own teachers"),
    ]:
        with pytest.raises(UserError, match=message):
            jobs.train(
                **{"labeled": sets.labeled, "unlabeled": sets.pool, "settings": TINY} | change, out=tmp_path / "r"
            )
    assert not (tmp_path / "r").exists()


def test_another_teacher_cannot_continue_a_run(run, sets, tmp_path):
    options = sets.inputs | {"out": tmp_path, "steps": 2, "settings": TINY}
    jobs.train(**options, teacher=run)
    with pytest.raises(UserError, match="digest of --teacher"):
        jobs.train(**options, teacher=tmp_path / "last.safetensors")


def test_rounds_of_st_can_be_added(sets, tmp_path):
    options = sets.inputs | {"out": tmp_path / "st", "steps": 4, "settings": TINY | {"flip": True}}
    jobs.train(**options, rounds=1)
    before = snapshot(tmp_path / "st/round-1")
    result = jobs.train(**options, rounds=2)
    assert snapshot(tmp_path / "st/round-1") == before
    assert [row["round"] for row in result["rounds"]] == [0, 1, 2]
    labels = jobs.inspect(tmp_path / "st/round-2/pool-0/labels")
    assert (labels["model"], labels["config"]["flip"]) == (str(tmp_path / "st/round-1/run/best.safetensors"), True)
    assert jobs.eval(tmp_path / "st", sets.val, **FP32)["miou"] == pytest.approx(
        max(r["miou"] for r in result["rounds"])
    )
    assert jobs.stats(tmp_path / "st")["validation_images"] == 7
    assert "2 of 2 rounds" in jobs.report(tmp_path / "st")["findings"][0]["finding"]
    with pytest.raises(UserError, match="--stable was None"):
        jobs.train(**options, stable=0.5)
    with pytest.raises(UserError, match="--val was"):
        jobs.train(**options | {"val": None}, rounds=5)
    assert jobs.train(**options, rounds=1)["planned_rounds"] == 2


def test_st_plus_plus_learns_the_stable_half_first_and_resumes_at_any_stage(sets, tmp_path, monkeypatch):
    options, out = (
        sets.inputs | {"steps": 6, "stable": 0.5, "settings": TINY | {"checkpoint_every": 1}},
        tmp_path / "st",
    )
    jobs.train(**options, out=out)
    stage = out / "round-1/pool-0"
    ranked = sorted(pq.read_table(stage / "stability.parquet").to_pylist(), key=lambda row: -row["stability"])
    assert ranked[0]["stability"] > ranked[-1]["stability"] > 0
    assert sorted(names(stage / "stable-labels")) == sorted(row["name"] for row in ranked[:8])
    assert sorted(names(stage / "rest-labels")) == sorted(row["name"] for row in ranked[8:])
    assert "round-0" in jobs.inspect(stage / "stable-labels")["model"]
    assert "stable-run" in jobs.inspect(stage / "rest-labels")["model"]
    assert jobs.inspect(out / "round-1/run")["unlabeled_images"]["of"] == 17

    expected, step, calls = (out / "last.safetensors").read_bytes(), Learner.step, []
    shutil.rmtree(out)

    def failing(self, number, batch):
        calls.append(number)
        if len(calls) % 7 == 4:
            raise RuntimeError("power cut")
        return step(self, number, batch)

    monkeypatch.setattr(Learner, "step", failing)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="power cut"):
            jobs.train(**options, out=out)
    jobs.train(**options, out=out)
    assert len(calls) == 3 * 6 + 3
    assert (out / "last.safetensors").read_bytes() == expected
