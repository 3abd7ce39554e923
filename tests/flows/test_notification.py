import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, temporary_settings

from harness.project import weak
from harness.servers import free_port
from promotion.errors import PromotionError
from promotion.lifecycle.records import Review
from promotion.rounds.machine import Machine
from promotion_flows.notification import notify
from promotion_flows.rounds import monitor_flow


@pytest.fixture(autouse=True)
def on_prefect(prefect_api):
    with temporary_settings({PREFECT_API_URL: prefect_api}):
        yield


@pytest.fixture
def inbox():
    received = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(
                json.loads(self.rfile.read(int(self.headers["content-length"])))["subject"]
            )
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name, port in ("team", server.server_port), ("dead", free_port()):
            url, body = (
                f"http://127.0.0.1:{port}/hunter2",
                {"subject": "{{subject}}", "text": "{{body}}"},
            )
            CustomWebhookNotificationBlock(name=name, url=url, json_data=body).save(
                name, overwrite=True
            )
        yield received
        server.shutdown()


@pytest.mark.slow
def test_each_piece_of_news_is_sent_once_and_a_failure_changes_nothing(
    project, inbox, prefect_api, caplog
):
    blocks = ["custom-webhook/dead", "custom-webhook/absent", "custom-webhook/team"]
    project.setup(notify=blocks, online={"approval": True}).register(weak)
    project.promote()
    for _ in range(2):
        assert monitor_flow(str(project.path)).outcome == "awaiting_approval"
    version = (
        Machine(project.config)
        .review(Review(approved=True, version=None, by="ann", why=""))
        .production
    )
    Machine(project.config).roll_back()
    notify(project.config)
    news = [
        f"version {version} needs approval",
        f"version {version} was promoted",
        "rolled back to version 1",
    ]
    assert inbox == [f"churn: {what}" for what in news]
    assert 'Sending to "custom-webhook/dead" failed' in caplog.text
    assert "hunter2" not in caplog.text
    artifact = httpx.get(f"{prefect_api}/artifacts/promotion-churn/latest", trust_env=False).json()
    assert artifact["data"].startswith("**Awaiting approval.**")


def test_a_failing_flow_tells_prefect_no_password(project, prefect_api, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    project.configure(tracking_uri=f"http://ann:hunter2@127.0.0.1:{free_port()}")
    with pytest.raises(PromotionError, match=r"127\.0\.0\.1"):
        monitor_flow(str(project.path))
    APILogWorker.drain_all()
    told = "".join(
        httpx.post(f"{prefect_api}/{kind}/filter", trust_env=False).text
        for kind in ("flow_runs", "logs")
    )
    assert "Traceback" in told
    assert "hunter2" not in told
