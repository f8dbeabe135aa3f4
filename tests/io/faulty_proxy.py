"""An HTTP proxy on loopback that misbehaves on request."""

import http.client
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: dict
    nbytes: int


@dataclass(frozen=True)
class Reply:
    """An error in S3's form, given in place of the server's reply."""

    status: int
    code: str


LOSE_THE_REPLY = "the server acts, but the connection closes"
CUT_THE_BODY = "the connection closes half way through the reply"


class FaultyProxy(ThreadingHTTPServer):
    """``fault(request)`` may wait, and returns None, a `Reply`, or one of the constants above."""

    request_queue_size = 64

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port, self.requests, self.fault = port, [], lambda request: None
        self.endpoint = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def fail(self, times, outcome, matches):
        """Give ``outcome`` to the first requests that match. Return those, as they come."""
        hit, lock, earlier = [], threading.Lock(), self.fault

        def fault(request):
            with lock:
                if len(hit) < times and matches(request):
                    hit.append(request)
                    return outcome
            return earlier(request)

        self.fault = fault
        return hit

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        headers.pop("expect", None)
        request = Request(self.command, self.path, headers, len(body))
        self.server.requests.append(request)
        outcome = self.server.fault(request)
        if isinstance(outcome, Reply):
            text = f"<Error><Code>{outcome.code}</Code><Message>planted</Message></Error>".encode()
            self.reply(outcome.status, [("Content-Length", len(text))], text)
            return
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        upstream.request(self.command, self.path, body, headers)
        response = upstream.getresponse()
        data = response.read()
        upstream.close()
        if outcome != LOSE_THE_REPLY:
            kept = data[: len(data) // 2] if outcome == CUT_THE_BODY else data
            self.reply(response.status, response.getheaders(), kept)
        self.close_connection |= outcome is not None

    def reply(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass
