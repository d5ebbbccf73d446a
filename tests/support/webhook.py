"""A webhook on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "T0-s3cret"


class WebhookServer:
    """It gives the `statuses` first, and then 200. None is no answer."""

    def __init__(self, *statuses):
        self.posts, self.statuses, self._closed = [], list(statuses), threading.Event()
        webhook = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                webhook.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                status = webhook.statuses.pop(0) if webhook.statuses else 200
                if status is None:
                    webhook._closed.wait()
                    return
                self.send_response(status)
                self.send_header("Location", webhook.url)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/services/{SECRET}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def events(self):
        return [post["event"] for post in self.posts]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()
