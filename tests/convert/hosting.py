"""Servers on loopback: one of a folder's files, and a stand-in for the Hugging Face hub."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Request(BaseHTTPRequestHandler):
    def do_GET(self):
        self.name = unquote(urlsplit(self.path).path).lstrip("/")
        self.server.answer(self)

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serving(answer):
    with Server(("127.0.0.1", 0), Request) as server:
        server.answer = answer
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def etag(content):
    return f'"{hashlib.sha1(content).hexdigest()}"'


def hosted(folder, interfere=lambda request: False, *, etags=True):
    """`interfere` returns true if it has dealt with the request. A request with no reply loses its connection."""

    def answer(request):
        if interfere(request):
            return None
        if not (folder / request.name).is_file():
            return request.reply(404)
        content = (folder / request.name).read_bytes()
        headers = {"ETag": etag(content)} if etags else {}
        if request.headers["If-Match"] not in (None, etag(content)):
            return request.reply(412)
        if "Range" not in request.headers:
            return request.reply(200, content, headers)
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        return request.reply(206, content[first : last + 1], headers)

    return serving(answer)


def hub(commits, resolve):
    """Of the one repository owner/name. `commits` has each one's folder, and `resolve` gives a revision's commit."""

    def answer(request):
        match request.name.split("/"):
            case ["api", "models", "owner", "name", "tree", commit]:
                paths = commits[commit].iterdir()
                files = [{"type": "file", "path": path.name, "size": path.stat().st_size, "oid": "0"} for path in paths]
                request.reply(200, json.dumps(files).encode())
            case ["api", "models", "owner", "name", *rest]:
                revision = rest[-1] if rest else "main"
                commit = revision if revision in commits else resolve(revision)
                if commit is None:
                    return request.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
                files = [{"rfilename": path.name} for path in commits[commit].iterdir()]
                request.reply(200, json.dumps({"id": "owner/name", "sha": commit, "siblings": files}).encode())
            case ["owner", "name", "resolve", commit, name]:
                content = (commits[commit] / name).read_bytes()
                request.reply(200, content, {"X-Repo-Commit": commit, "ETag": etag(content)})
            case _:
                request.reply(404)
        return None

    return serving(answer)
