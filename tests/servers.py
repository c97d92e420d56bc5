"""Real servers on 127.0.0.1 for tests and benchmarks: S3, a proxy that misbehaves, and a Ray cluster."""

import http.client
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3
import psutil
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

BIN = Path(sys.executable).parent
KEYS = {"AWS_ACCESS_KEY_ID": "testing-key", "AWS_SECRET_ACCESS_KEY": "testing-secret"}

# `ray start --address` does not join a cluster that is kept on loopback, so a node starts as Ray's test clusters do.
NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict(min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0)
place = dict(gcs_address=sys.argv[1], temp_dir=sys.argv[2], node_ip_address="127.0.0.1")
node = Node(RayParams(num_cpus=1, num_gpus=0, object_store_memory=10**8, **ports, **place), head=False)
print("Ray runtime started")
signal.pause()
"""


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting for {condition}")
        time.sleep(0.05)
    return result


def kill_tree(pid):
    """End a process that we started, and all that it started."""
    with suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def s3_client(port):
    keys = {name.lower(): value for name, value in KEYS.items()}
    config = Config(retries={"total_max_attempts": 1})
    return boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", region_name="us-east-1", config=config, **keys)


@contextmanager
def s3_server(folder, moto=False):
    """SeaweedFS where `weed` is on the path, and otherwise moto. Yields the port."""
    ports = free_ports(8)
    if shutil.which("weed") and not moto:
        names = [f"{part}.port{kind}" for part in ("s3", "filer", "master", "volume") for kind in ("", ".grpc")]
        command = ["weed", "server", f"-dir={folder}", "-s3", *(f"-{n}={p}" for n, p in zip(names, ports, strict=True))]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
        command += ["-master.volumeSizeLimitMB=512", "-volume.max=400", "-volume.preStopSeconds=0"]
    else:
        command = [BIN / "moto_server", "-H", "127.0.0.1", "-p", str(ports[0])]
    process = subprocess.Popen(command, env=os.environ | KEYS, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def takes_a_file():
        with suppress(BotoCoreError, ClientError):
            with suppress(ClientError):
                s3_client(ports[0]).create_bucket(Bucket="first")
            return s3_client(ports[0]).put_object(Bucket="first", Key="file", Body=b"1")

    try:
        wait_until(takes_a_file)
        yield ports[0]
    finally:
        kill_tree(process.pid)
        process.wait()


class Proxy(ThreadingHTTPServer):
    """Passes requests on. `fault(request)` may name a way to fail one: 503, hang up, cut reply, stall or cut upload."""

    request_queue_size = 256

    def __init__(self, upstream, port=0):
        super().__init__(("127.0.0.1", port), _Relay)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_address[1]}"
        self.requests, self.latency, self.fault = [], 0, lambda request: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients that are killed leave broken connections."""


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path, self.headers.get("Authorization", "")))
        fault = self.server.fault(self)
        time.sleep(self.server.latency + 3 * (fault == "stall"))
        self.close_connection = fault in ("hang up", "cut reply", "cut upload")
        if isinstance(fault, tuple):
            return self.reply(
                fault[0], [("Content-Length", len(fault[1]))], b"" if self.command == "HEAD" else fault[1]
            )
        if fault == 503:
            return self.reply(503, [("Content-Length", 0)], b"")
        if fault != "hang up":
            with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
                upstream.request(
                    self.command,
                    self.path,
                    body[: len(body) // 2] if fault == "cut upload" else body,
                    dict(self.headers),
                )
                if fault != "cut upload":
                    reply = upstream.getresponse()
                    data = reply.read()
                    dropped = (
                        "connection",
                        "transfer-encoding",
                        *(() if self.command == "HEAD" else ("content-length",)),
                    )
                    headers = [(name, value) for name, value in reply.getheaders() if name.lower() not in dropped]
                    headers += [] if self.command == "HEAD" else [("Content-Length", len(data))]
                    self.reply(reply.status, headers, data[: len(data) // 2] if fault == "cut reply" else data)

    def reply(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        """Quiet."""


class Cluster:
    """A head without CPUs and any number of nodes, each a process tree of its own. Run jobs with `environment`."""

    def __init__(self, variables):
        self._scratch = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")  # a socket's path must be short
        Path(self._scratch.name, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray probes for a cloud
        port, dashboard, client = free_ports(3)
        self.address, self.nodes = f"127.0.0.1:{port}", []
        self.environment = (
            os.environ
            | variables
            | {
                "HOME": self._scratch.name,
                "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
                "RAY_ADDRESS": self.address,
                "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}",
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": secrets.token_hex(32),
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
                "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
                "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
                "RAY_health_check_period_ms": "500",
                "GLOO_SOCKET_IFNAME": "lo",
                "CUDA_VISIBLE_DEVICES": "",
            }
        )
        ports = [f"--port={port}", f"--dashboard-port={dashboard}", f"--ray-client-server-port={client}"]
        ports += ["--min-worker-port=0", "--max-worker-port=0", f"--dashboard-agent-listen-port={free_ports(1)[0]}"]
        head = [BIN / "ray", "start", "--head", "--block", "--node-ip-address=127.0.0.1", "--disable-usage-stats"]
        sizes = ["--num-cpus=0", "--object-store-memory=100000000"]
        self._head = self._start([*head, *sizes, *ports, f"--temp-dir={self._scratch.name}"])

    def add_node(self, **variables):
        self.nodes.append(self._start([sys.executable, "-c", NODE, self.address, self._scratch.name], **variables))
        return self.nodes[-1]

    def kill_node(self, node):
        kill_tree(node.pid)
        node.wait()
        self.nodes.remove(node)

    def node_of(self, pid):
        ancestors = {parent.pid for parent in psutil.Process(pid).parents()}
        return next(node for node in self.nodes if node.pid in ancestors)

    def close(self):
        for node in [*self.nodes, self._head]:
            kill_tree(node.pid)
            node.wait()
        with suppress(OSError):
            self._scratch.cleanup()

    def _start(self, command, **variables):
        log = Path(self._scratch.name, f"{secrets.token_hex(4)}.log")
        environment = {name: value for name, value in (self.environment | variables).items() if name != "RAY_ADDRESS"}
        with log.open("w") as sink:
            process = subprocess.Popen(command, env=environment | {"PYTHONUNBUFFERED": "1"}, stdout=sink, stderr=sink)
        wait_until(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process
