"""A real Prometheus with the committed rules, and a real Alertmanager that posts to a local webhook."""

import contextlib
import http.server
import json
import threading
import time
import urllib.error
import urllib.parse
import urllib.request

import yaml

from operators.tools import RULES, serving
from support.ports import reserve_port
from support.waiting import until

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, data=None):
    with _DIRECT.open(url, data, timeout=30) as reply:
        return reply.read().decode()


def answers(url):
    with contextlib.suppress(OSError):
        return fetch(url)
    return None


class Monitoring:
    def __init__(self, stack, folder, targets):
        self.notified = []
        self.started_at = time.time()
        alertmanager = self._start_alertmanager(stack, folder, self._start_webhook(stack))
        self.url = self._start_prometheus(stack, folder, targets, alertmanager)

    def ask(self, endpoint, **arguments):
        try:
            answer = fetch(f"{self.url}/api/v1/{endpoint}", urllib.parse.urlencode(arguments).encode())
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{arguments}: {error.read().decode()}") from None
        return json.loads(answer)["data"]

    def now(self, query):
        return self.ask("query", query=query)["result"]

    def since_start(self, query):
        return self.ask("query_range", query=query, start=self.started_at, end=time.time(), step=1)["result"]

    def _start_webhook(self, stack):
        notified = self.notified

        class Webhook(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                notified.extend(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"])
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        server = stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Webhook))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}/"

    @staticmethod
    def _start_alertmanager(stack, folder, webhook):
        config = {
            "route": {"receiver": "test", "group_by": ["..."], "group_wait": "1s"},
            "receivers": [{"name": "test", "webhook_configs": [{"url": webhook}]}],
        }
        flags = f"--storage.path={folder / 'alerts'}", "--cluster.listen-address="
        return _serve(stack, folder, "prometheus-alertmanager", config, flags)

    @staticmethod
    def _start_prometheus(stack, folder, targets, alertmanager):
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(RULES)],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alertmanager]}]}]},
            "scrape_configs": [{"job_name": "rankwatch", "static_configs": [{"targets": targets}]}],
        }
        flags = f"--storage.tsdb.path={folder / 'series'}", "--rules.alert.resend-delay=2s"
        return "http://" + _serve(stack, folder, "prometheus", config, flags)


def _serve(stack, folder, name, config, flags):
    address, path, log = f"127.0.0.1:{reserve_port()}", folder / f"{name}.yaml", folder / f"{name}.log"
    path.write_text(yaml.dump(config))
    stack.enter_context(
        serving(name, f"--config.file={path}", f"--web.listen-address={address}", *flags, log=log)
    )
    until(lambda: answers(f"http://{address}/-/ready"), log.read_text)
    return address
