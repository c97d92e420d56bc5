import shutil

import numpy as np
import pytest
from builders import TINY, read_index, snapshot
from labelmill import jobs
from labelmill.jobs import UserError

QUICK = TINY | {"probe": False, "burn_in": 0}


def test_a_sweep_has_nested_subsets_and_resumes_and_grows(sets, tmp_path):
    options = sets.inputs | {"out": tmp_path / "sweep", "steps": 5, "settings": QUICK, "workers": 1}
    first = jobs.scale(**options, sizes="4, 17", seeds=1)
    assert (first["forecast"], first["finding"]) == (None, "One seed cannot tell a gain from noise. Add seeds.")
    before = snapshot(tmp_path / "sweep/size-4/seed-0")
    shutil.rmtree(tmp_path / "sweep/size-17/seed-0/run")
    result = jobs.scale(**options, sizes=[8, 17], seeds=2)
    assert (result["resumed_from"], result["runs"]) == (2, {"done": 8, "of": 8})
    assert snapshot(tmp_path / "sweep/size-4/seed-0") == before
    assert result.items() >= {k: v for k, v in jobs.inspect(tmp_path / "sweep").items() if k != "kind"}.items()

    def subset(size, seed):
        return {row["name"] for row in read_index(tmp_path / f"sweep/size-{size}/seed-{seed}/pool-0")}

    assert subset(4, 1) < subset(8, 1) < subset(17, 1)
    assert len(subset(8, 1)) == 8
    assert subset(8, 0) != subset(8, 1)
    runs = [jobs.inspect(tmp_path / f"sweep/size-{size}/seed-{seed}/run") for size in (0, 17) for seed in (0, 1)]
    assert [(run["method"], run["steps"]) for run in runs[1:3]] == [("supervised", 5), ("unimatch-v2", 5)]
    assert runs[2]["miou"] == pytest.approx(jobs.train(**options | {"out": tmp_path / "whole"})["miou"])
    largest = result["sizes"][-1]
    assert largest["gain"] == pytest.approx(np.dot([run["miou"] for run in runs], [-0.5, -0.5, 0.5, 0.5]))
    assert largest["gain_low"] < largest["gain"] < largest["gain_high"]
    assert result["self_test"]["measured"] == largest["miou"]
    with pytest.raises(UserError, match="steps was 5 and is now 6"):
        jobs.scale(**options | {"steps": 6}, sizes=[8])


def test_equal_epochs_give_a_smaller_pool_fewer_steps(sets, tmp_path):
    jobs.scale(
        **sets.inputs, out=tmp_path, sizes="6,17", seeds=1, steps=7, equal_epochs=True, settings=QUICK | {"burn_in": 1}
    )
    assert [jobs.inspect(tmp_path / f"size-{size}/seed-0/run")["steps"] for size in (0, 6, 17)] == [7, 3, 7]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [("1k", "whole numbers"), ("1,000", "whole numbers"), ("18", "pool's 17"), ("", "between")],
)
def test_bad_sizes(sets, tmp_path, sizes, message):
    with pytest.raises(UserError, match=message):
        jobs.scale(**sets.inputs, out=tmp_path / "sweep", sizes=sizes, steps=2, settings=QUICK)
    assert not (tmp_path / "sweep").exists()
