"""As much of the Hub as the real client needs in order to push and to load, on loopback."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.private = {}, {}

    def commit_id(self, repo):
        return hashlib.sha1(b"".join(self.files[repo].values())).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization']}/{request['name']}"
            hub.files.setdefault(repo, {})
            hub.private.setdefault(repo, request.get("private") is True or request.get("visibility") == "private")
            return self.reply({"url": f"{hub.url}/{repo}"})
        repo, action = re.fullmatch(r"/api/models/(.+)/(preupload|commit)/main", path).groups()
        if action == "preupload":
            names = [file["path"] for file in json.loads(body)["files"]]
            return self.reply({"files": [{"path": n, "uploadMode": "regular", "shouldIgnore": False} for n in names]})
        for entry in map(json.loads, body.splitlines()):
            if entry["key"] == "file":
                hub.files[repo][entry["value"]["path"]] = base64.b64decode(entry["value"]["content"])
        commit = hub.commit_id(repo)
        return self.reply({"commitUrl": f"{hub.url}/{repo}/commit/{commit}", "commitOid": commit})

    def do_GET(self):
        hub = self.server
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")[1:]
        repo, rest = "/".join(parts[:2]), parts[2:]
        if repo not in hub.files:
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        files, commit = hub.files[repo], hub.commit_id(repo)
        if rest[:1] in ([], ["revision"]):
            return self.reply({"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        if rest[0] == "tree" and len(rest) == 2:
            return self.reply([{"type": "file", "path": n, "size": len(v), "oid": _tag(v)} for n, v in files.items()])
        if rest[0] == "resolve" and (content := files.get("/".join(rest[2:]))) is not None:
            return self.reply(content, 200, {"ETag": f'"{_tag(content)}"', "X-Repo-Commit": commit})
        return self.reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, content, status=200, headers=()):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def _tag(content):
    return hashlib.sha1(content).hexdigest()
