import json
import random
import re
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
import servers
from builders import TINY, put, snapshot, stored, write_scenes, write_tar
from labelmill import jobs
from labelmill.storage.location import Location
from labelmill.storage.stores import s3 as s3_module

FP32 = {"precision": "fp32"}


def upload(files, root):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda name: (Location.of(root) / name).write(files[name]), files))


def download(root):
    return {file.name: (Location.of(root) / file.name).read() for file in Location.of(root).files()}


def flaky(share):
    rng = random.Random(0)
    return lambda request: (
        rng.choice([503, "hang up", "cut reply", "cut upload"][: 3 + (request.command == "PUT")])
        if rng.random() < share
        else None
    )


@pytest.mark.parametrize("kind", ["s3", "flaky s3", "fsspec"])
def test_every_command_works_on_a_store(kind, s3, sets, tmp_path):
    root = f"memory://{s3.bucket}" if kind == "fsspec" else s3.url
    s3.proxy.fault = flaky(0.1 if kind == "flaky s3" else 0)
    write_scenes(tmp_path / "in", 4)
    write_tar(tmp_path / "in/web.tar", {f"odd %20#+ü/{name}": data for name, data in snapshot(sets.pictures).items()})
    upload(snapshot(tmp_path / "in"), f"{root}/in")

    def everything(root):
        jobs.pack(f"{root}/in/pictures", f"{root}/set", masks=f"{root}/in/truth", classes=f"{root}/in/names.txt")
        jobs.pack(f"{root}/in/web.tar", f"{root}/pool", shard_size=9)
        data = {"labeled": f"{root}/set", "unlabeled": f"{root}/pool", "val": f"{root}/set"}
        for _ in range(2):
            jobs.train(**data, out=f"{root}/run", steps=6, settings=TINY | {"checkpoint_every": 2})
            jobs.label(f"{root}/run", f"{root}/pool", f"{root}/labels", settings=FP32)
            jobs.export(f"{root}/labels", f"{root}/masks")
        assert jobs.label(f"{root}/run", f"{root}/in/pictures", f"{root}/loose")["images"] == 4
        assert all(jobs.inspect(f"{root}/{name}", verify=True)["verified"] for name in ("set", "run", "labels"))
        names = [re.sub(r"events\..*", "", name) for name in download(f"{root}/run")]
        return (
            jobs.eval(f"{root}/run", f"{root}/set")["miou"],
            jobs.stats(f"{root}/labels"),
            download(f"{root}/masks"),
            names,
        )

    remote = everything(root)
    assert remote == everything(tmp_path)
    assert len(remote[2]) == 17


def test_a_listing_past_1000_keys_survives_a_failure_between_pages(s3, monkeypatch):
    names = [f"deep/{number:05d}.jpg" for number in range(1100)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: s3.client.put_object(Bucket=s3.bucket, Key=f"many/{name}", Body=b"x"), names))
    s3.client.put_object(Bucket=s3.bucket, Key="many-more/a.jpg", Body=b"x")
    s3.proxy.fault = lambda request: 503 if 2 <= len(s3.proxy.requests) <= 8 else None
    assert [file.name for file in Location.of(f"{s3.url}/many").files()] == names
    assert len(s3.proxy.requests) > 8


def test_large_files_go_in_parts_and_broken_or_slow_replies_are_repeated(s3, monkeypatch):
    monkeypatch.setattr(s3_module, "READ_TIMEOUT", timedelta(seconds=2))
    file, data = Location.of(f"{s3.url}/large.bin"), random.Random(0).randbytes(35 << 20)
    faults = iter([None, "cut upload", 503])
    s3.proxy.fault = lambda request: next(faults, None)
    file.write(data)
    faults, before = iter(["stall", "cut reply", "cut reply"]), len(s3.proxy.requests)
    assert file.read_range(5, 100_000) == data[5:100_005]
    assert len(s3.proxy.requests) == before + 4
    with file.reading() as path:
        assert path.read_bytes() == data
    assert (file.read_range(len(data) - 2, 10), file.read_range(len(data) + 5, 10)) == (data[-2:], b"")


def test_an_error_while_writing_publishes_nothing(s3, tmp_path):
    def write_half(file):
        with file.writing() as path:
            path.write_bytes(b"half")
            raise KeyError

    for root in (Location.of(s3.url), Location.of(tmp_path)):
        with pytest.raises(KeyError):
            write_half(root / "file.bin")
        assert root.files() == []


def test_retries_are_bounded(s3, monkeypatch):
    monkeypatch.setenv("LABELMILL_STORE_PATIENCE", "0.5")
    s3.proxy.fault = lambda request: 503
    with pytest.raises(OSError, match=r"has answered 503, for 0\.5 seconds"):
        Location.of(f"{s3.url}/a.txt").read()
    assert 4 < len(s3.proxy.requests) < 60


def test_a_missing_bucket_is_named(s3, tmp_path):
    with pytest.raises(OSError, match="no such bucket"):
        jobs.pack("s3://no-such-bucket/photos", tmp_path / "set")


def test_a_refusal_is_not_retried_and_shows_no_credentials(s3):
    reply = b"<Error><Code>SignatureDoesNotMatch</Code><CanonicalRequest>token:TOPSECRET</CanonicalRequest></Error>"
    s3.proxy.fault = lambda request: (403, reply)
    with pytest.raises(PermissionError, match="403 SignatureDoesNotMatch") as caught:
        Location.of(f"{s3.url}/a.txt").read()
    assert "TOPSECRET" not in "".join(traceback.format_exception(caught.value))
    assert len(s3.proxy.requests) == 1


def test_expiring_credentials_are_renewed(s3, tmp_path, monkeypatch):
    def issue(key):
        expiry = (datetime.now(UTC) + timedelta(minutes=2)).isoformat()
        fields = {
            "Version": 1,
            "AccessKeyId": key,
            "SecretAccessKey": "secret",
            "SessionToken": "token",
            "Expiration": expiry,
        }
        put(tmp_path / "keys.json", json.dumps(fields))

    script = put(tmp_path / "issue.py", f"print(open({str(tmp_path / 'keys.json')!r}).read())")
    monkeypatch.setenv(
        "AWS_CONFIG_FILE",
        str(put(tmp_path / "config", f"[profile job]\ncredential_process = {sys.executable} {script}")),
    )
    monkeypatch.setattr(s3_module, "CREDENTIAL_LIFE", timedelta(0))
    s3.proxy.fault = lambda request: (200, b"fine")
    for key in ("FIRSTKEY", "SECONDKEY"):
        issue(key)
        servers.wait_until(
            lambda key=key: Location.of(f"s3://job@{s3.bucket}/a.txt").read() and key in s3.proxy.requests[-1][2], 20
        )
    assert "FIRSTKEY" in s3.proxy.requests[0][2]


def test_source_and_destination_on_different_endpoints(s3, sets, run, labels, tmp_path, monkeypatch):
    with servers.s3_server(tmp_path, moto=True) as port:
        servers.s3_client(port).create_bucket(Bucket=s3.bucket)
        profile = f"[profile other]\nendpoint_url = http://127.0.0.1:{port}\n"
        profile += "aws_access_key_id = OTHERKEY\naws_secret_access_key = OTHERSECRET"
        monkeypatch.setenv("AWS_CONFIG_FILE", str(put(tmp_path / "config", profile)))
        upload(snapshot(sets.pictures), f"s3://other@{s3.bucket}/photos")
        assert Location.of(s3.url).files() == []
        jobs.pack(f"s3://other@{s3.bucket}/photos", f"s3://other@{s3.bucket}/pool", shard_size=7)
        jobs.label(run, f"s3://other@{s3.bucket}/pool", f"{s3.url}/labels", settings=FP32)
        assert jobs.inspect(f"{s3.url}/labels", verify=True)["verified"]
    files = download(f"{s3.url}/labels")
    assert not re.search(b"OTHERKEY|OTHERSECRET|testing-", b"".join(files.values()))
    upload(files, tmp_path / "labels")
    assert stored(tmp_path / "labels", "mask") == stored(labels, "mask")


def test_a_dry_run_writes_nothing_and_foretells_bytes_and_requests(s3, sets, run):
    upload(snapshot(sets.pool), f"{s3.url}/pool")
    estimate = jobs.label(run, f"{s3.url}/pool", f"{s3.url}/labels", dry_run=True)
    assert Location.of(f"{s3.url}/labels").files() == []
    assert (estimate["images"], estimate["shards"], estimate["hours"] > 0) == (17, 3, True)
    assert estimate["read_bytes"] == sum(map(len, snapshot(sets.pictures).values()))

    s3.proxy.requests.clear()
    jobs.label(run, f"{s3.url}/pool", f"{s3.url}/labels")
    for_shards = [path for _, path, _ in s3.proxy.requests if re.search(r"\d{6}\.(tar|parquet)", path)]
    assert estimate["requests"] == len(for_shards)
    assert estimate["write_bytes"] == pytest.approx(
        sum(f.size for f in Location.of(f"{s3.url}/labels").files()), rel=0.4
    )
    assert jobs.label(run, f"{s3.url}/pool", f"{s3.url}/labels", dry_run=True)["images"] == 0
