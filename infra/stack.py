"""`make up` and `make down`: PostgreSQL, S3, MLflow, and Prefect's server and worker, on loopback.

Passwords are made on first use, and kept with the ports in the stack's folder.
"""

import hashlib
import json
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import boto3
import httpx
import psycopg2
from botocore.exceptions import BotoCoreError, ClientError

from promotion_flows.environment import direct_loopback

FOLDER = Path(".promotion/stack")
TOOLS = Path(__file__).parents[1] / ".tools" / "bin"
BIN = Path(sys.executable).parent
# How many seconds a service gets to stop, before it is killed.
PATIENCE = 20
PORTS = ("postgres", "mlflow", "prefect", "s3", "master", "volume", "filer")
SERVICES = ("postgres", "s3", "mlflow", "prefect", "worker")
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
}
# PostgreSQL refuses to run as root.
DATABASE_USER = "postgres" if os.geteuid() == 0 else None


def free_port(preferred: int = 0) -> int:
    with suppress(OSError), socket.create_server(("127.0.0.1", preferred)) as listener:
        return listener.getsockname()[1]
    return free_port()


def postgres_program(name: str) -> Path | None:
    found = [*sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}")), shutil.which(name)]
    return next((Path(path) for path in found[-2:] if path), None)


def tool(name: str) -> str | None:
    return shutil.which(name, path=f"{TOOLS}{os.pathsep}{os.environ['PATH']}")


class Stack:
    def __init__(self, folder: Path, preferred: dict[str, int] | None = None) -> None:
        self.folder = folder.absolute()
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        if not (saved := self.folder / "settings.json").exists():
            names = (*PORTS, *(f"{name}.grpc" for name in PORTS[3:]))
            ports = {name: free_port((preferred or {}).get(name, 0)) for name in names}
            saved.write_text(json.dumps([ports, secrets.token_hex(16), secrets.token_hex(16)]))
        self.ports, self._password, self._s3_secret = json.loads(saved.read_text())
        self.cluster = self.folder / "postgres"
        if DATABASE_USER:  # who may not be allowed into root's folders
            self.cluster = Path(
                "/var/tmp", f"promotion-{hashlib.sha256(bytes(self.folder)).hexdigest()[:12]}"
            )

    def url(self, service: str) -> str:
        return f"http://127.0.0.1:{self.ports[service]}"

    def database(self, name: str, driver: str = "+psycopg2") -> str:
        return f"postgresql{driver}://promotion:{self._password}@127.0.0.1:{self.ports['postgres']}/{name}"

    @property
    def environment(self) -> dict[str, str]:
        """What a client of the stack needs."""
        return QUIET | {
            "MLFLOW_TRACKING_URI": self.url("mlflow"),
            "PREFECT_API_URL": f"{self.url('prefect')}/api",
            "PROMOTION_EVENTS": self.database("events"),
            "AWS_ENDPOINT_URL": self.url("s3"),
            "AWS_ACCESS_KEY_ID": "promotion",
            "AWS_SECRET_ACCESS_KEY": self._s3_secret,
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    def s3(self):
        return boto3.client(
            "s3",
            endpoint_url=self.url("s3"),
            aws_access_key_id="promotion",
            aws_secret_access_key=self._s3_secret,
            region_name="us-east-1",
        )

    def up(self) -> None:
        for group in (("postgres", "s3"), ("mlflow", "prefect"), ("worker",)):
            self.start(*group)
        exports = (
            f"export {name}={shlex.quote(value)}\n" for name, value in self.environment.items()
        )
        (self.folder / "env").write_text("".join(exports))

    def down(self, patience: float = PATIENCE) -> None:
        for service in reversed(SERVICES):
            self.stop(service, patience)

    def start(self, *services: str) -> None:
        """Start those that are not running, and wait until all of them answer."""
        os.environ.update(direct_loopback())
        for service in services:
            if not self._pid(service):
                self._spawn(service)
        for service in services:
            self._wait(service, lambda service=service: self._is_ready(service))

    def stop(self, service: str, patience: float = PATIENCE) -> None:
        if pid := self._pid(service):
            os.kill(pid, signal.SIGINT if service == "postgres" else signal.SIGTERM)
            deadline = time.monotonic() + patience
            while self._pid(service) and time.monotonic() < deadline:
                time.sleep(0.1)
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)

    def _spawn(self, service: str) -> None:
        command, settings = getattr(self, f"_{service}")()
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "MLFLOW_", "PREFECT_"))
        }
        inherited |= {
            "PREFECT_HOME": str(self.folder / "prefect"),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        }
        with (self.folder / f"{service}.log").open("ab") as log:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/" if service == "postgres" else self.folder,
                env=inherited | self.environment | settings,
                user=DATABASE_USER if service == "postgres" else None,
                start_new_session=True,
            )
        (self.folder / f"{service}.pid").write_text(f"{process.pid} {_started(process.pid)}")

    def _pid(self, service: str) -> int | None:
        """The service's process, unless it has ended or its id has passed to another."""
        with suppress(FileNotFoundError):
            pid, _, started = (self.folder / f"{service}.pid").read_text().partition(" ")
            return int(pid) if started and _started(int(pid)) == started else None
        return None

    def _wait(self, service: str, ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 180
        while self._pid(service) and time.monotonic() < deadline:
            with suppress(httpx.HTTPError, psycopg2.OperationalError, BotoCoreError, ClientError):
                if ready():
                    return
            time.sleep(0.2)
        raise SystemExit(f"{service} did not start; see {self.folder / service}.log")

    def _is_ready(self, service: str) -> bool:
        if service == "postgres":
            self._create_databases()
        elif service == "s3":
            s3 = self.s3()
            for bucket in {"data", "mlflow"} - {b["Name"] for b in s3.list_buckets()["Buckets"]}:
                s3.create_bucket(Bucket=bucket)
        elif service == "worker":
            pool = f"{self.url('prefect')}/api/work_pools/promotion"
            return httpx.get(pool, trust_env=False).json().get("status") == "READY"
        else:
            path = "/health" if service == "mlflow" else "/api/health"
            return httpx.get(self.url(service) + path, trust_env=False).is_success
        return True

    def _create_databases(self) -> None:
        connection = psycopg2.connect(self.database("postgres", driver=""))
        connection.autocommit = True
        for name in ("mlflow", "prefect", "events"):
            with suppress(psycopg2.errors.DuplicateDatabase):
                connection.cursor().execute(f"CREATE DATABASE {name}")
        connection.close()

    def _postgres(self):
        if not (initdb := postgres_program("initdb")):
            raise SystemExit("PostgreSQL is not installed; on Debian: apt-get install postgresql")
        if not self.cluster.exists():
            with tempfile.NamedTemporaryFile("w", buffering=1) as password:
                password.write(f"{self._password}\n")
                if DATABASE_USER:
                    shutil.chown(password.name, DATABASE_USER)
                options = [
                    "-U",
                    "promotion",
                    "-A",
                    "scram-sha-256",
                    "-E",
                    "UTF8",
                    "--pwfile",
                    password.name,
                ]
                subprocess.run(
                    [initdb, "-D", self.cluster, *options],
                    user=DATABASE_USER,
                    cwd="/",
                    check=True,
                    stdout=subprocess.DEVNULL,
                )
        listen = ["-h", "127.0.0.1", "-p", str(self.ports["postgres"]), "-k", ""]
        return [initdb.with_name("postgres"), "-D", self.cluster, *listen], {}

    def _s3(self):
        if not (weed := tool("weed")):
            raise SystemExit("SeaweedFS is not installed; run `make tools`, or put `weed` on PATH")
        (data := self.folder / "s3").mkdir(exist_ok=True)
        ports = [
            f"-{name}.port{kind}={self.ports[name + kind]}"
            for name in PORTS[3:]
            for kind in ("", ".grpc")
        ]
        options = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3 -s3.port.iceberg=0 "
        options += "-master.volumeSizeLimitMB=64 -volume.max=50 -volume.preStopSeconds=0"
        return [weed, "server", f"-dir={data}", *options.split(), *ports], {}

    def _mlflow(self):
        options = ["--host=127.0.0.1", f"--port={self.ports['mlflow']}", "--workers=1"]
        settings = {
            "MLFLOW_BACKEND_STORE_URI": self.database("mlflow"),
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        return [BIN / "mlflow", "server", *options, "--artifacts-destination=s3://mlflow"], settings

    def _prefect(self):
        options = ["--host=127.0.0.1", f"--port={self.ports['prefect']}"]
        settings = {
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": self.database("prefect", "+asyncpg"),
            "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "10",
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(self.folder / "prefect-ui"),
        }
        return [BIN / "prefect", "server", "start", *options], settings

    def _worker(self):
        # The worker creates its pool. `prefect work-pool create` would have the server call GitHub.
        options = ["--pool=promotion", "--type=process", "--install-policy=never"]
        return [BIN / "prefect", "worker", "start", *options], {"PREFECT_WORKER_QUERY_SECONDS": "3"}


def _started(pid: int) -> str:
    found = subprocess.run(
        ["ps", "-o", "stat=,lstart=", "-p", str(pid)], capture_output=True, text=True
    )
    state, _, started = found.stdout.strip().partition(" ")
    return "" if state.startswith("Z") else started.strip()


if __name__ == "__main__":
    stack = Stack(FOLDER, {"mlflow": 5000, "prefect": 4200, "s3": 8333})
    if sys.argv[1:] == ["up"]:
        stack.up()
        for name in ("MLflow", "Prefect", "S3"):
            print(f"{name:9}{stack.url(name.lower())}")
        print(f"To use them in this shell: . {FOLDER / 'env'}")
    else:
        stack.down()
