"""`stats` beyond shares, `select`, and what training records of each class."""

import io
import shutil

import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from builders import PLAIN, TINY, put, read_index, scene, snapshot, stored, stored_planes, write_scenes
from labelmill import jobs
from labelmill.jobs import UserError
from labelmill.jobs.statistics import open_pool
from labelmill.pipeline.trust import Judged
from PIL import Image

FP32 = {"settings": {"precision": "fp32"}}


def ranked(selection):
    return pq.read_table(selection / "ranking.parquet")["name"].to_pylist()


def test_precision_and_coverage_at_any_threshold_need_no_model(run, labels, sets, tmp_path):
    jobs.label(run, sets.val, tmp_path / "val", **FP32)
    parts = [stored_planes(tmp_path / "val"), stored_planes(tmp_path / "val", "confidence"), stored_planes(sets.val)]
    guess, percent, truth = (np.concatenate([part[name].ravel() for name in parts[0]]) for part in parts)
    alone = shutil.copytree(labels, tmp_path / "labels")
    for threshold in (0, int(np.median(percent[guess == 1]))):
        kept = (guess == 1) & (percent >= threshold)
        expected = {"precision": 100 * (truth[kept] == 1).mean(), "coverage": 100 * kept.sum() / (guess == 1).sum()}
        for source, val in ((run, None), (alone, None), (alone, tmp_path / "val")):
            row = jobs.stats(source, threshold=threshold / 100, val=val)["classes"][1]
            assert {name: row[name] for name in expected} == pytest.approx(expected, abs=0.1)
    own = jobs.stats(run, precision=0.9)["classes"][0]["own_threshold"]
    assert jobs.stats(run, threshold=own)["classes"][0]["precision"] >= 90


def test_export_applies_each_classs_own_threshold(labels, tmp_path):
    rows = jobs.stats(labels, precision=0.97)["classes"]
    least = np.array([100 if row["own_threshold"] is None else round(100 * row["own_threshold"]) for row in rows])
    assert len(set(least)) > 1
    jobs.export(labels, tmp_path, precision=0.97)
    mask, percent = (stored_planes(labels, part)["102.jpg"] for part in ("mask", "confidence"))
    assert np.array_equal(Image.open(tmp_path / "102.png"), np.where(percent >= least[mask], mask, 255))


def test_accuracy_is_not_claimed_without_a_matching_validation(run, labels, sets, tmp_path):
    alone = shutil.copy(run / "best.safetensors", tmp_path / "model.safetensors")
    jobs.label(alone, sets.pool, tmp_path / "alone")
    jobs.label(run, sets.pool, tmp_path / "flipped", settings={"flip": True})
    for source, reason in (
        (tmp_path / "alone", "came without"),
        (tmp_path / "flipped", "flip"),
        (labels, "10 validation images"),
    ):
        result = jobs.stats(source)
        assert result["estimated_accuracy"] is None
        assert reason in result["caveats"][0]
    jobs.label(run, sets.val, tmp_path / "val")
    for source, options, message in [
        (tmp_path / "flipped", {"val": tmp_path / "val"}, "Use the same"),
        (tmp_path / "flipped", {"val": labels}, "no true labels"),
        (tmp_path / "alone", {"precision": 0.9}, "cannot be met"),
        (labels, {"precision": 95}, "as in 0.98"),
        (alone, {}, "run with a held-out --val"),
        (sets.pool, {}, "holds no labels"),
    ]:
        with pytest.raises(UserError, match=message):
            jobs.stats(source, **options)


def test_mended_masks_are_never_judged_by_the_old_ones(run, tmp_path):
    options = write_scenes(tmp_path, 3)
    jobs.pack(tmp_path / "pictures", tmp_path / "first", **options)
    jobs.label(run, tmp_path / "first", tmp_path / "labels")
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    assert jobs.label(run, moved, tmp_path / "labels")["resumed_from"] == 3
    assert stored(tmp_path / "labels", "truth") == stored(moved, "mask")
    put(tmp_path / "truth/001.png", scene(9)[1])
    jobs.pack(tmp_path / "pictures", tmp_path / "second", **options)
    with pytest.raises(UserError, match=r"true labels that .* have changed, such as 001\.jpg"):
        jobs.label(run, tmp_path / "second", tmp_path / "labels")


def test_a_models_masks_never_pass_for_the_truth(run, labels, sets, tmp_path):
    jobs.label(run, sets.val, tmp_path / "labels")
    jobs.select(tmp_path / "labels", tmp_path / "suspects", by="errors")
    assert stored(tmp_path / "suspects", "mask") == stored(sets.val, "mask")
    assert jobs.inspect(tmp_path / "suspects", verify=True)["classes"] == jobs.inspect(sets.val)["classes"]
    assert jobs.eval(run, labels)["against"] == "model-made labels"
    with pytest.raises(UserError, match="holds a model's labels"):
        jobs.train(labeled=sets.labeled, val=labels, out=tmp_path / "run", settings=TINY)


def test_pandas_and_duckdb_read_the_tables_as_they_lie(run, labels):
    for folder in (*(labels / "stats").iterdir(), *(run / "metrics").iterdir()):
        assert len(duckdb.read_parquet(f"{folder}/*.parquet").fetchall()) == len(pd.read_parquet(folder)) > 0
    lengths = duckdb.read_parquet(f"{labels}/stats/embeddings/*").select("list_dot_product(embedding, embedding)")
    assert np.ravel(lengths.fetchall()) == pytest.approx(1, abs=0.01)


def test_class_shares_are_recorded_for_each_pool_and_a_vanished_class_is_named(run, sets, tmp_path, capsys):
    for number in range(4):
        put(tmp_path / f"green/{number}.png", np.full((50, 50, 3), (40, 120 + number, 40), np.uint8))
    jobs.pack(tmp_path / "green", tmp_path / "ground")
    options = {"labeled": sets.labeled, "teacher": run, "steps": 8, "settings": TINY | PLAIN | {"threshold": 0}}
    jobs.train(**options, unlabeled=[sets.pool, tmp_path / "ground"], out=tmp_path / "both")
    table = pd.read_parquet(tmp_path / "both/metrics/classes")
    assert table.groupby(["step", "pool"])["share"].sum().to_numpy() == pytest.approx(1)
    shares = table.groupby(["class", "pool"])["share"].mean()
    assert shares["box", 1] < 0.02 < 0.1 < shares["box", 0]
    assert "almost no pseudo-label" not in capsys.readouterr().err

    rows = jobs.train(**options, unlabeled=tmp_path / "ground", out=tmp_path / "one")["classes"]
    assert rows[1]["pseudo_percent"] < 1 < 10 < rows[1]["labeled_percent"]
    assert "almost no pseudo-label is of box" in capsys.readouterr().err

    rows = jobs.train(**options | {"steps": 2}, unlabeled=tmp_path / "ground", out=tmp_path / "too-short")["classes"]
    assert rows[1]["pseudo_percent"] < 1
    assert "almost no pseudo-label" not in capsys.readouterr().err


def test_a_selection_is_a_data_set_that_copies_nothing(labels, sets, tmp_path):
    result = jobs.select(labels, tmp_path / "best", count=5, keep_leaks=True)
    table = pd.read_parquet(labels / "stats/images").sort_values("confidence", ascending=False)
    assert ranked(tmp_path / "best") == [row["name"] for row in result["first"]] == list(table["name"][:5])
    assert not list((tmp_path / "best").rglob("*.tar"))
    assert stored(tmp_path / "best", "mask").items() < stored(labels, "mask").items()
    summary, masks = jobs.inspect(tmp_path / "best", verify=True), stored_planes(tmp_path / "best").values()
    assert [row["pixels"] for row in summary["classes"]] == sum(
        np.bincount(m.ravel(), minlength=3) for m in masks
    ).tolist()
    trained = jobs.train(
        labeled=sets.labeled, unlabeled=tmp_path / "best", out=tmp_path / "run", steps=2, settings=TINY
    )
    assert (trained["method"], trained["unlabeled_images"]) == ("self-training", {"seen": 5, "of": 5})
    assert jobs.export(tmp_path / "best", tmp_path / "masks")["images"] == 5

    before = snapshot(tmp_path / "best")
    jobs.select(labels, tmp_path / "best", count=5, keep_leaks=True)
    for dest, options, message in [
        ("best", {"count": 6}, "--count was 5"),
        ("masks", {}, "already holds other files"),
        ("new", {"by": "relaible"}, "Did you mean 'reliable'"),
        ("new", {"classes": "boxes"}, "Did you mean 'box'"),
        ("new", {"count": 2, "share": 0.5}, "either"),
        ("new", {"by": "errors"}, "no true labels"),
        ("new", {"min_confidence": 0.99999}, "No image is left"),
    ]:
        with pytest.raises(UserError, match=message):
            jobs.select(labels, tmp_path / dest, **options)
    assert snapshot(tmp_path / "best") == before
    assert not (tmp_path / "new").exists()


def test_a_balanced_selection_and_a_class_filter_find_the_rare_class(run, tmp_path):
    for number in range(12):
        image, mask = scene(number)
        image[(mask == 2) & (number >= 2)] = (40, 120, 40)
        put(tmp_path / f"pictures/{number:02d}.png", image)
    jobs.label(run, tmp_path / "pictures", tmp_path / "labels")
    jobs.select(tmp_path / "labels", tmp_path / "balanced", by="balanced", share=0.5, keep_leaks=True)
    assert {"00.png", "01.png"} < set(ranked(tmp_path / "balanced"))
    assert len(set(ranked(tmp_path / "balanced"))) == 6
    assert jobs.select(tmp_path / "labels", tmp_path / "bars", classes=["bar"], keep_leaks=True)["images"] < 12
    assert {"00.png", "01.png"} <= set(ranked(tmp_path / "bars"))
    assert jobs.select(tmp_path / "labels", tmp_path / "next", by="unsure", count=3, keep_leaks=True)["images"] == 3


@pytest.fixture(scope="module")
def voc(real_data, pretrained, tmp_path_factory):
    """DINOv2-S with a probe on 40 VOC images, and its labels of the 316 others, whose truth is known."""
    root, source = tmp_path_factory.mktemp("voc"), real_data / "voc-small"
    lines = (source / "splits/val.txt").read_text().splitlines()[:30]
    lists = {name: source / f"splits/few/{name}.txt" for name in ("labeled", "unlabeled")}
    for name, file in (lists | {"val": put(root / "val.txt", "\n".join(lines))}).items():
        jobs.pack(source, root / name, list=file, classes=source / "classes.txt")
    result = jobs.train(labeled=root / "labeled", val=root / "val", out=root / "run", steps=1, settings={"batch": 2})
    assert result["miou"] > 35
    jobs.label(root / "run", root / "unlabeled", root / "labels")
    return root


def test_the_estimates_interval_covers_the_truth_over_random_splits(voc):
    judged = Judged.of(*(pq.read_table(voc / "labels/stats" / kind) for kind in ("images", "truth")))
    masks, truths = stored_planes(voc / "labels"), stored_planes(voc / "unlabeled")
    table = pq.read_table(voc / "labels/stats/images").to_pandas()
    right, known = np.array([[(masks[n] == truths[n]).sum(), (truths[n] != 255).sum()] for n in table["name"]]).T
    rng, hits, errors = np.random.default_rng(0), [], []
    for _ in range(500):
        in_val = rng.permutation(len(table)) < 80
        rows, pixels = in_val[judged.image], table["count"][~in_val].to_numpy(float)
        val = Judged(judged.confidence, *(column[rows] for column in list(vars(judged).values())[1:]))
        confidence = np.average(judged.confidence[~in_val], weights=pixels)
        estimate = val.estimate_accuracy(confidence, pixels.sum() ** 2 / (pixels @ pixels))
        truth = 100 * right[~in_val].sum() / known[~in_val].sum()
        hits.append(estimate.low <= truth <= estimate.high)
        errors.append(abs(estimate.value - truth))
    assert np.mean(hits) == pytest.approx(0.9, abs=0.05)
    assert np.mean(errors) < 2
    result = jobs.stats(voc / "labels")
    assert result["estimated_accuracy"] == pytest.approx(100 * right.sum() / known.sum(), abs=5)
    assert not result["unlike_validation"]


def test_duplicates_leaks_and_strangers_among_real_images(voc, real_data, tmp_path):
    def worse(data):
        image, sink = Image.open(io.BytesIO(data)), io.BytesIO()
        image.resize((image.width * 19 // 20, image.height * 19 // 20)).save(sink, "JPEG", quality=75)
        return sink.getvalue()

    pool, val = (list(stored(voc / name, "image").values()) for name in ("unlabeled", "val"))
    kinds = {"a": pool[:40], "copy": map(worse, pool[:5]), "leak": map(worse, val[:3])}
    for kind, images in kinds.items():
        for number, data in enumerate(images):
            put(tmp_path / f"pool/{kind}{number}.jpg", data)
    for number, file in enumerate(sorted((real_data / "bccd/JPEGImages").iterdir())[:12]):
        put(tmp_path / f"cells/cell{number}.jpg", Image.open(file).resize((224, 168)))
    shutil.copy(tmp_path / "cells/cell0.jpg", tmp_path / "pool")
    jobs.label(voc / "run", tmp_path / "pool", tmp_path / "labels")
    result = jobs.stats(tmp_path / "labels", similar=True)
    pairs = {tuple(sorted(row.values())) for row in result["duplicate_images"]}
    assert pairs == {(f"a{n}.jpg", f"copy{n}.jpg") for n in range(5)}
    assert sorted(row["name"] for row in result["leaked_images"]) == ["leak0.jpg", "leak1.jpg", "leak2.jpg"]
    assert "cell0.jpg" in [row["name"] for row in result["far_images"][:2]]
    assert jobs.select(tmp_path / "labels", tmp_path / "clean", dedupe=True)["left_out"] == {
        "leaked": 3,
        "duplicates": 5,
    }
    assert open_pool(tmp_path / "labels").distance.max() > 1

    jobs.label(voc / "run", tmp_path / "cells", tmp_path / "cell-labels")
    assert "unlike the validation set" in jobs.stats(tmp_path / "cell-labels")["caveats"][0]
    with pytest.raises(UserError, match="looks unlike the validation set"):
        jobs.export(tmp_path / "cell-labels", tmp_path / "masks", precision=0.9)
    with pytest.raises(UserError, match="has no true labels"):
        jobs.export(tmp_path / "cell-labels", tmp_path / "masks", precision=0.9, val=tmp_path / "labels")
    assert "repeat labelled images" not in str(result["caveats"])
    assert not any("labelled right" in row["finding"] for row in jobs.report(tmp_path / "cell-labels")["findings"])


def test_corrupted_masks_rank_as_the_likeliest_errors(voc, real_data, tmp_path):
    images, masks = stored(voc / "unlabeled", "image"), stored_planes(voc / "unlabeled")
    names = [row["name"] for row in read_index(voc / "unlabeled")[:70]]
    for number, name in enumerate(names):
        mask = masks[name].copy()
        if number < 8:  # the objects get another class, or are forgotten
            is_object = (mask > 0) & (mask < 255)
            mask[is_object] = (mask[is_object] % 20 + 1) * (number % 2)
        put(tmp_path / f"pictures/{number:02d}.jpg", images[name])
        put(tmp_path / f"truth/{number:02d}.png", mask)
    classes = real_data / "voc-small/classes.txt"
    jobs.pack(tmp_path / "pictures", tmp_path / "set", masks=tmp_path / "truth", classes=classes)
    jobs.label(voc / "run", tmp_path / "set", tmp_path / "labels")
    jobs.select(tmp_path / "labels", tmp_path / "suspects", by="errors", count=12)
    assert sum(int(name[:2]) < 8 for name in ranked(tmp_path / "suspects")) >= 6
