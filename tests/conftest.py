import os
import uuid
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import servers
import task_sources
from builders import TINY, write_scenes
from hypothesis import settings
from labelmill import jobs

# Nothing here may reach beyond this machine, or a cluster or an account that the developer has set up.
for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_ADDRESS"))]:
    del os.environ[name]
os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    **servers.KEYS,
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
}
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    if "LABELMILL_TEST_DATA" not in os.environ:
        pytest.skip("set LABELMILL_TEST_DATA to the folder of real data sets")
    return Path(os.environ["LABELMILL_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def pretrained():
    from labelmill.models.catalog import fetch_pretrained

    try:
        fetch_pretrained("resnet18.a1_in1k")
        return fetch_pretrained("dinov2-small")
    except OSError:
        if os.environ.get("CI"):
            raise
        pytest.skip("needs DINOv2-S and ResNet-18 in the hub's cache; `make weights` fetches them")


@pytest.fixture(scope="session")
def sets(tmp_path_factory):
    """A labelled set, a pool of three uneven shards, and a validation set of mixed sizes. Read-only."""
    root = tmp_path_factory.mktemp("sets")
    sizes = ((60, 45), (47, 66), (90, 50))
    jobs.pack(root / "a/pictures", root / "labeled", **write_scenes(root / "a", 6))
    write_scenes(root / "b", 17, first=100, sizes=sizes)
    jobs.pack(root / "b/pictures", root / "pool", shard_size=7)
    jobs.pack(root / "c/pictures", root / "val", **write_scenes(root / "c", 7, first=200, sizes=sizes), shard_size=3)
    inputs = {"labeled": root / "labeled", "unlabeled": root / "pool", "val": root / "val"}
    flags = [f"--{name}={path}" for name, path in inputs.items()]
    return SimpleNamespace(inputs=inputs, flags=flags, pool=root / "pool", pictures=root / "b/pictures", **inputs)


@pytest.fixture(scope="session")
def run(sets, tmp_path_factory):
    """A tiny model that has learnt the scenes. Read-only."""
    out = tmp_path_factory.mktemp("trained") / "run"
    jobs.train(**sets.inputs, out=out, steps=60, settings=TINY | {"validate_every": 20})
    return out


@pytest.fixture(scope="session")
def labels(run, sets, tmp_path_factory):
    """The pool, labelled by that model in one process. Read-only."""
    out = tmp_path_factory.mktemp("labelled") / "labels"
    jobs.label(run, sets.pool, out, workers=1, settings={"precision": "fp32"})
    return out


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A new bucket behind a proxy that can misbehave. `client` goes straight to the server."""
    bucket, client = f"test-{uuid.uuid4().hex[:12]}", servers.s3_client(s3_server)
    client.create_bucket(Bucket=bucket)
    with servers.Proxy(s3_server) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield SimpleNamespace(url=f"s3://{bucket}", bucket=bucket, client=client, proxy=proxy)


@pytest.fixture(scope="session")
def task_sets(tmp_path_factory):
    """For a task's name: its labelled set, its pool in two shards, and its validation set. Read-only."""

    @cache
    def packed(task):
        root = tmp_path_factory.mktemp(task)
        for name, numbers in {"labeled": range(6), "unlabeled": range(10, 18), "val": range(20, 32)}.items():
            source = task_sources.write(task, root / f"{name}-files", numbers)
            jobs.pack(source, root / name, task=task, unlabeled=name == "unlabeled", shard_size=4)
        return {name: root / name for name in ("labeled", "unlabeled", "val")}

    return packed
