"""Faults on a cluster of a head and two nodes, with all data in S3. Each outcome is compared with an unbroken run."""

import io
import json
import os
import re
import signal
import subprocess
import sys
import time
import uuid
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import servers
import torch
import yaml
from builders import TINY, as_flags, command, snapshot, stored_planes, weight_distance
from labelmill import jobs
from PIL import Image
from safetensors.torch import load

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
SETTINGS = TINY | {"steps": 16, "burn_in": 2, "lr": 5e-5, "threshold": 0, "checkpoint_every": 4}


@pytest.fixture(scope="module")
def world(s3_server, sets, run, tmp_path_factory):
    folder, client = tmp_path_factory.mktemp("faults"), servers.s3_client(s3_server)
    client.create_bucket(Bucket="faults")
    jobs.pack(sets.pictures, folder / "pool", shard_size=2)
    jobs.train(**sets.inputs | {"unlabeled": folder / "pool"}, out=folder / "unbroken", settings=SETTINGS)
    for name, source in {"labeled": sets.labeled, "val": sets.val, "pool": folder / "pool", "model": run}.items():
        for file, data in snapshot(source).items():
            client.put_object(Bucket="faults", Key=f"data/{name}/{file}", Body=data)
    (faults := folder / "switches").mkdir()
    variables = {"FAULTS": str(faults), "PYTHONPATH": str(ROOT / "tests/faults")}
    with (
        servers.Proxy(s3_server) as proxy,
        closing(servers.Cluster(variables | {"AWS_ENDPOINT_URL": proxy.url})) as cluster,
    ):
        yield SimpleNamespace(cluster=cluster, proxy=proxy, client=client, faults=faults, folder=folder)


class Job:
    """One output in the bucket, and the commands that write it."""

    def __init__(self, world, labels):
        self.world, self.labels, self.processes = world, labels, []
        self.key = uuid.uuid4().hex
        self.out = f"s3://faults/{self.key}"

    def switch(self, name, value):
        (self.world.faults / name).write_text(str(value))

    def held(self):
        """The pid of the worker that waits at a hold."""
        servers.wait_until(lambda: (self.world.faults / "held").exists() or self.processes[-1].poll() is not None)
        assert self.processes[-1].poll() is None, self.processes[-1].communicate()[1]
        return int((self.world.faults / "held").read_text())

    def release(self, name="held"):
        (self.world.faults / name).unlink()

    def start(self, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.processes.append(
            subprocess.Popen(command(*arguments, "--json"), env=self.world.cluster.environment, **pipes)
        )
        return self.processes[-1]

    def train(self, workers=2, *flags):
        data = [
            f"--{flag}=s3://faults/data/{name}"
            for flag, name in zip(("labeled", "unlabeled", "val"), ("labeled", "pool", "val"), strict=True)
        ]
        return self.start("train", *data, "--out", self.out, "--workers", workers, *as_flags(SETTINGS), *flags)

    def label(self, pool="data/pool"):
        return self.start("label", "s3://faults/data/model", f"s3://faults/{pool}", self.out, "--set=precision=fp32")

    def finish(self, code=0):
        out, errors = self.processes[-1].communicate(timeout=400)
        assert self.processes[-1].returncode == code, errors
        assert "Traceback" not in errors
        return SimpleNamespace(log=errors, **json.loads(out or "{}"))

    def files(self, prefix=""):
        start, client = f"{self.key}/", self.world.client
        listing = client.list_objects_v2(Bucket="faults", Prefix=start + prefix).get("Contents", [])
        keys = [entry["Key"] for entry in listing if entry["Size"]]
        return {key[len(start) :]: client.get_object(Bucket="faults", Key=key)["Body"].read() for key in keys}

    def assert_trained(self):
        last, unbroken = "checkpoints/000000016.safetensors", self.world.folder / "unbroken"
        ours, theirs = load(self.files(last)[last]), load((unbroken / last).read_bytes())
        assert weight_distance(ours, theirs) < 1e-5
        rows = [
            row for data in self.files("metrics/train").values() for row in pq.read_table(io.BytesIO(data)).to_pylist()
        ]
        assert [row["loss"] for row in rows] == pytest.approx(
            pq.read_table(unbroken / "metrics/train")["loss"].to_pylist(), rel=1e-3
        )

    def assert_labelled(self, tmp_path):
        for name, data in self.files().items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(data)
        ours, theirs = stored_planes(tmp_path), stored_planes(self.labels)
        assert sorted(pq.read_table(tmp_path / "stats/images")["name"].to_pylist()) == sorted(ours) == sorted(theirs)
        assert all((ours[name] == theirs[name]).mean() > 0.999 for name in theirs)
        assert len(list(tmp_path.glob("shards/*"))) == 9


@pytest.fixture
def job(world, labels):
    while len(world.cluster.nodes) < 2:
        world.cluster.add_node()
    yield (job := Job(world, labels))
    world.proxy.fault = lambda request: None
    for process in job.processes:
        process.kill()
        process.wait()
    for file in world.faults.iterdir():
        file.unlink()
    for node in world.cluster.nodes[2:]:
        world.cluster.kill_node(node)


def test_the_documented_submit_lines(job, world, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/recipe.yaml").write_text(yaml.safe_dump(SETTINGS))
    lines = re.findall(r"^ray job submit .*", (ROOT / "docs/cluster.md").read_text(), re.MULTILINE)
    assert len(lines) == 4
    for line in lines:
        environment = world.cluster.environment | {"DATA": "s3://faults/data"}
        done = subprocess.run(
            line, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=400
        )
        assert (done.returncode, "succeeded" in done.stdout) == (0, True), done.stdout + done.stderr
    job.key = "data/run"
    job.assert_trained()
    job.key = "data/masks"
    assert [Image.open(io.BytesIO(data)).mode for data in job.files().values()] == ["P"] * 17


def test_training_outlives_a_worker_and_then_a_node(job, world):
    job.switch("hold-step", 6)
    job.train()
    os.kill(job.held(), signal.SIGKILL)
    job.release()
    job.switch("hold-step", 10)
    world.cluster.kill_node(world.cluster.node_of(job.held()))
    job.release()
    log = job.finish().log
    assert re.search(r"(?s)back to step 4.*2 x cpu.*back to step 8.*1 x cpu", log), log
    job.assert_trained()


def test_training_grows_back_when_a_node_returns(job, world):
    job.switch("hold-step", 5)
    job.train()
    world.cluster.kill_node(world.cluster.node_of(job.held()))
    job.release()
    job.switch("hold-step", 6)
    job.held()
    world.cluster.add_node()
    assert any("The cluster has grown" in line for line in job.processes[-1].stderr)
    time.sleep(1)
    job.release()
    assert "2 x cpu. Continuing from step 7" in job.finish().log
    job.assert_trained()


def test_a_killed_driver_continues_on_other_workers_and_sigterm_saves_first(job):
    job.switch("hold-step", 6)
    driver = job.train()
    job.held()
    driver.kill()
    driver.wait()
    job.release()

    job.switch("hold-step", 9)
    driver = job.train(workers=1)
    job.held()
    driver.send_signal(signal.SIGTERM)
    assert any("Saving a checkpoint" in line for line in driver.stderr)
    time.sleep(1)
    job.release()
    job.finish(130)
    job.train()
    assert job.finish().resumed_from == 10
    job.assert_trained()


def test_a_kill_during_a_checkpoints_upload_and_then_a_full_disk(job, world):
    def cut(request):
        if request.command == "PUT" and "checkpoints/000000008" in request.path:
            driver.kill()
            return "cut upload"

    world.proxy.fault = cut
    driver = job.train()
    driver.wait()
    assert json.loads(job.files("state.json")["state.json"])["step"] == 4
    assert list(job.files("checkpoints")) == ["checkpoints/000000004.safetensors"]

    job.switch("full-disk", "checkpoints/000000012")
    time.sleep(5)  # for the dead driver's workers to end
    world.proxy.fault = lambda request: None
    job.train()
    assert "Make room" in job.finish(2).log
    job.release("full-disk")
    job.train(workers=1)
    assert job.finish().resumed_from == 8
    job.assert_trained()


def test_training_splits_its_batch_when_memory_runs_out_and_outlasts_the_store(job, world):
    job.switch("most-images", 1)
    job.switch("hold-step", 6)
    job.train(2, "--set=micro_batch=2")
    job.held()
    back = time.monotonic() + 30
    world.proxy.fault = lambda request: "hang up" if time.monotonic() < back else None
    job.release()
    log = job.finish().log
    assert ("micro_batch=1" in log, "goes back" in log) == (True, False)
    job.assert_trained()


@pytest.mark.parametrize("victim", ["actor", "node", "driver"])
def test_labelling_outlives(job, world, tmp_path, victim):
    job.switch("hold-shard", 5)
    driver = job.label()
    pid = job.held()
    if victim == "node":
        world.cluster.kill_node(world.cluster.node_of(pid))
    elif victim == "actor":
        os.kill(pid, signal.SIGKILL)
    else:
        servers.wait_until(lambda: job.files("index"))
        driver.kill()
        driver.wait()
        servers.wait_until(lambda: not Path(f"/proc/{pid}").exists())
        job.label()
    job.release()
    result = job.finish()
    assert (result.images, result.resumed_from > 0) == (17, victim == "driver")
    job.assert_labelled(tmp_path)


def test_a_kill_during_a_shards_upload_and_then_a_full_disk(job, world, tmp_path):
    def cut(request):
        if request.command == "PUT" and f"{job.key}/shards/000003" in request.path:
            for file in world.faults.glob("labelled-by-*"):
                servers.kill_tree(int(file.name.rpartition("-")[2]))
                file.unlink()
            world.proxy.fault = lambda request: None
            job.switch("full-disk", "stats/classes/000003")
            return "cut upload"

    world.proxy.fault = cut
    job.label()
    assert "Make room" in job.finish(2).log
    assert "index/000003.parquet" not in job.files("index")
    job.release("full-disk")
    job.label()
    job.finish()
    job.assert_labelled(tmp_path)


def test_bad_shards_are_set_aside_and_named(job, world, tmp_path):
    good = snapshot(world.folder / "pool")
    flipped = bytearray(good["shards/000002.tar"])
    flipped[900] ^= 1

    def upload(files):
        for name, data in files.items():
            world.client.put_object(Bucket="faults", Key=f"{job.key}-pool/{name}", Body=bytes(data))

    upload(good | {"shards/000001.tar": good["shards/000001.tar"][:700], "shards/000002.tar": flipped})
    job.switch("crash-shard", 7)
    job.label(f"{job.key}-pool")
    log = job.finish(2).log
    for text in (
        "3 shards were set aside",
        "000001.tar is cut short",
        "000002.tar fails its checksum",
        "000007.tar: its worker died 3",
    ):
        assert text in log
    assert len(job.files("index")) == 6
    assert len(list(world.faults.glob("crashed-*"))) <= 3

    upload(good)
    job.release("crash-shard")
    job.label(f"{job.key}-pool")
    assert job.finish().resumed_from == 11
    job.assert_labelled(tmp_path)


def test_labelling_shows_progress_refuses_a_rival_and_outlasts_the_store(job, world, tmp_path):
    job.switch("hold-shard", 6)
    first = job.label()
    job.held()
    job.label()
    assert "Another job" in job.finish(2).log
    job.start("inspect", job.out)
    seen = job.finish()
    assert (seen.running["activity"], seen.running["of"], seen.complete) == ("labelling", 17, False)
    assert 0 < seen.running["done"] < 17
    assert seen.seconds_left >= 0

    back = time.monotonic() + 30
    world.proxy.fault = lambda request: "hang up" if time.monotonic() < back else None
    job.release()
    job.processes.append(first)
    job.finish()
    job.assert_labelled(tmp_path)


def test_labelling_takes_up_a_node_that_joins(job, world, tmp_path):
    world.cluster.kill_node(world.cluster.nodes[1])
    job.switch("hold-shard", 0)
    job.label()
    job.held()
    world.cluster.add_node()
    servers.wait_until(lambda: len(list(world.faults.glob("labelled-by-*"))) == 2)
    job.release()
    job.finish()
    job.assert_labelled(tmp_path)


def test_the_start_up_check_names_what_is_missing(job, world):
    job.train(3, "--set=batch=6", "--set=wait_minutes=0.02")
    assert "needs 3 workers with 1 CPU each, and the cluster has room for 2" in job.finish(2).log
    job.start(
        "label",
        "s3://faults/data/model",
        "s3://faults/data/pool",
        job.out + "-x",
        "--set=device=gpu",
        "--set=wait_minutes=0",
    )
    assert "a GPU each, and the cluster has room for 0" in job.finish(2).log
    for variables, message in [
        ({"ANOTHER_VERSION": "1"}, "has labelmill 0.0.1"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "LABELMILL_STORE_PATIENCE": "0"}, "cannot read s3://faults/"),
    ]:
        node = world.cluster.add_node(**variables)
        job.train()
        assert message in job.finish(2).log
        world.cluster.kill_node(node)
    assert not job.files("checkpoints")


def test_jobs_ask_an_autoscaler_for_nodes_and_the_demand_dies_with_them(job, world):
    def pending():
        # Through a file, because Ray prints the news of the killed nodes on stdout at any moment.
        table = world.folder / "placement_groups.json"
        dump = f"with open({str(table)!r}, 'w') as file: json.dump(ray.util.placement_group_table(), file)"
        script = f"import json, ray\nray.init()\n{dump}"
        subprocess.run([sys.executable, "-c", script], env=world.cluster.environment, check=True)
        groups = json.loads(table.read_text()).values()
        return [group["bundles"]["0"] for group in groups if group["state"] == "PENDING"]

    for node in list(world.cluster.nodes):
        world.cluster.kill_node(node)
    launched = Path(world.cluster.environment["HOME"], "ray_bootstrap_config.yaml")
    launched.write_text((ROOT / "ray_cluster.yaml").read_text())
    try:
        driver = job.train()
        servers.wait_until(lambda: pending() == [{"CPU": 1, "GPU": 1}] * 2)
        driver.kill()
        driver.wait()
        servers.wait_until(lambda: not pending())
        job.train(2, "--set=device=cpu")
        servers.wait_until(lambda: pending() == [{"CPU": 1}] * 2)
        world.cluster.add_node()
        world.cluster.add_node()
        job.finish()
    finally:
        launched.write_text("{}")
    job.assert_trained()


def test_only_the_driver_needs_the_hub(job, world, pretrained):
    """The nodes' home is empty and they are offline, so their weights can only have come from the driver."""
    cache = str(Path(pretrained).parents[3])
    world.cluster.environment["HF_HUB_CACHE"] = cache
    try:
        job.train(2, "--set=encoder=dinov2-small", "--set=freeze_encoder=true", "--steps=3")
    finally:
        del world.cluster.environment["HF_HUB_CACHE"]
    job.finish()
    weights = load(job.files("last.safetensors")["last.safetensors"])
    assert torch.equal(weights["encoder.vit.pos_embed"], load(Path(pretrained).read_bytes())["pos_embed"])
    assert not job.files("pretrained")
