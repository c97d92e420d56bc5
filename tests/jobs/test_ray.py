"""Real Ray, started by the command itself."""

import json
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pyarrow.parquet as pq
import pytest
from builders import TINY, as_flags, command, run_cli, stored, stored_planes, weight_distance, write_scenes
from labelmill import jobs
from safetensors.torch import load_file

SETTINGS = TINY | {"batch": 10, "burn_in": 2, "ohem": True, "ohem_min_kept": 500, "lr": 5e-5, "threshold": 0}


def watch(arguments, until=lambda: False):
    """Run a command. Returns its output, and every address that it or its children listened on or connected to."""
    process = subprocess.Popen(command(*arguments, "--json"), stdout=subprocess.PIPE, text=True)
    addresses, family = set(), set()
    while process.poll() is None and not until():
        with suppress(psutil.Error):
            family |= {psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)}
        pids = {member.pid for member in family}
        for socket in psutil.net_connections("tcp"):
            addresses |= {end.ip for end in (socket.laddr, socket.raddr) if end and socket.pid in pids}
        time.sleep(0.3)
    for member in family if process.poll() is None else ():
        with suppress(psutil.Error):
            member.kill()
    return process.communicate()[0], addresses


def weights(run):
    return load_file(max((run / "checkpoints").glob("*.safetensors")))


@pytest.fixture(scope="module")
def alone(sets, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    jobs.train(**sets.inputs, out=out, steps=6, settings=SETTINGS)
    return out


@pytest.mark.parametrize("workers", [2, 4])
def test_workers_change_nothing_and_stay_on_loopback(alone, sets, tmp_path, workers):
    """Five groups on uneven shares, a labelled set of one shard, and a pool and a validation set of three."""
    output, addresses = watch(
        ["train", *sets.flags, "--out", tmp_path, "--steps=6", "--workers", workers, *as_flags(SETTINGS)]
    )
    assert json.loads(output)["steps"] == 6
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert weight_distance(weights(tmp_path), weights(alone)) < 1e-6
    ours, theirs = (pq.read_table(run / "metrics/train").to_pydict() for run in (tmp_path, alone))
    for name in ("loss", "gradient_norm", "lr", "kept"):
        assert ours[name][2:] == pytest.approx(theirs[name][2:], rel=1e-4)
    ours, theirs = (pq.read_table(run / "metrics/val").to_pydict() for run in (tmp_path, alone))
    assert ours["images"] == [7, 7]
    assert ours["miou"] == pytest.approx(theirs["miou"], abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("shard_size", [17, 5, 2])
def test_killed_workers_resume_to_the_same_weights_on_any_shards(sets, tmp_path, shard_size):
    write_scenes(tmp_path, 13)
    shards = jobs.pack(tmp_path / "pictures", tmp_path / "pool", shard_size=shard_size)["shards"]
    assert shards == {17: 1, 5: 3, 2: 7}[shard_size]
    flags = [
        "--labeled",
        sets.labeled,
        "--unlabeled",
        tmp_path / "pool",
        "--val",
        sets.val,
        "--steps=40",
        "--workers=4",
    ]
    train = ["train", *flags, *as_flags(SETTINGS | {"checkpoint_every": 4}), "--out"]
    assert json.loads(watch([*train, tmp_path / "whole"])[0])["unlabeled_images"] == {"seen": 13, "of": 13}
    if shards == 7:
        watch([*train, tmp_path / "cut"], until=(tmp_path / "cut/state.json").exists)
        assert 0 < json.loads(watch([*train, tmp_path / "cut"])[0])["resumed_from"] < 40
        assert weight_distance(weights(tmp_path / "cut"), weights(tmp_path / "whole")) < 1e-5


def test_a_workers_error_is_one_message(sets, tmp_path):
    settings = as_flags(TINY | {"lr": 1e30})
    done = run_cli("train", *sets.flags, "--out", tmp_path, "--steps=30", "--workers=2", *settings)
    assert done.returncode == 2
    assert "not finite in 5 steps" in done.stderr
    assert "Traceback" not in done.stderr


def test_two_actors_label_as_one_process_does(run, labels, sets, tmp_path):
    output, addresses = watch(["label", run, sets.pool, tmp_path, "--workers=2", "--set=precision=fp32"])
    assert json.loads(output)["images"] == 17
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    ours, theirs = stored_planes(tmp_path), stored_planes(labels)
    assert all((ours[name] == theirs[name]).mean() > 0.999 for name in theirs)


def test_two_actors_pack_as_one_process_does(sets, tmp_path):
    assert run_cli("pack", sets.pictures, tmp_path, "--workers=2", "--shard-size=7").returncode == 0
    assert stored(tmp_path, "image") == stored(sets.pool, "image")
    assert (tmp_path / "manifest.json").read_text() == (sets.pool / "manifest.json").read_text()


@pytest.mark.slow
def test_a_sweeps_runs_share_two_actors(sets, tmp_path):
    settings = TINY | {"probe": False}
    options = ["--sizes=4,8", "--seeds=1", "--steps=4", "--json", *sets.flags, *as_flags(settings)]
    shared, alone = (run_cli("scale", *options, "--out", tmp_path / str(n), "--workers", n) for n in (2, 1))
    assert shared.returncode == 0, shared.stderr
    ours, theirs = ([row["miou"] for row in json.loads(done.stdout)["sizes"]] for done in (shared, alone))
    assert len(ours) == 3
    assert ours == pytest.approx(theirs, abs=0.5)


def test_a_job_moves_to_actors_once_it_proves_long(sets, tmp_path):
    script = (
        "import sys; from labelmill.jobs import dispatch, pack; dispatch.local_cpus = lambda: 2\n"
        "for dispatch.RAY_SECONDS in (1000, 0):\n"
        f"    pack({str(sets.pictures)!r}, f'set-{{dispatch.RAY_SECONDS}}', shard_size=3)\n"
        "    open('used', 'a').write(str('ray' in sys.modules))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "used").read_text() == "FalseTrue"
    assert stored(tmp_path / "set-0", "image") == stored(sets.pool, "image")
