import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import servers
from labelmill.storage import claims
from labelmill.storage.claims import Claim, claimed, running_job
from labelmill.storage.errors import UserError
from labelmill.storage.location import Location


@pytest.fixture(params=["local", "s3"])
def output(request, tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "BEAT_SECONDS", 0.3)
    return Location.of(tmp_path / "out" if request.param == "local" else f"{request.getfixturevalue('s3').url}/out")


def plant(output, number, **fields):
    beat = {"token": "theirs", "host": "elsewhere", "pid": 1, "pid_space": "another", "time": time.time()}
    (output / f".claims/{number}.json").write(json.dumps(beat | fields).encode())


def test_a_second_job_is_refused_until_the_first_ends(output):
    with claimed(output) as first:
        first.report("Labelling", 3, 10, 1.0)
        with pytest.raises(UserError, match="Another job"):
            Claim(output)
        assert servers.wait_until(lambda: running_job(output).done) == 3
    assert (output.files(), running_job(output)) == ([], None)
    Claim(output).release()


def test_a_dead_jobs_claim_expires_even_if_its_clock_ran_ahead(output):
    plant(output, 4, time=time.time() + 10**6)
    with claimed(output):
        assert [file.name for file in output.files() if file.name.endswith(".json")] == [".claims/5.json"]


def test_of_many_that_start_at_once_one_wins(output):
    def take(_):
        with suppress(UserError):
            return Claim(output)

    with ThreadPoolExecutor(6) as threads:
        (winner,) = filter(None, threads.map(take, range(6)))
    winner.release()
    assert output.files() == []


def test_a_job_that_was_taken_over_stops_and_leaves_the_new_claim(output):
    def has_stopped():
        with suppress(UserError):
            return claim.report("Training", 1, 2, 1.0)
        return True

    with claimed(output) as claim:
        plant(output, 2)
        servers.wait_until(has_stopped, 20)
    assert running_job(output).token == "theirs"
