"""A local folder served as the bucket `runs`, with what the emulator lacks: paging, faults and a record of requests."""

import json
from urllib.parse import parse_qsl, unquote, urlsplit

from support.serving import LoopbackServer, QuietHandler

PAGE_SIZE = 7


class LoopbackBucket(LoopbackServer):
    request_queue_size = 128

    def __init__(self, root):
        super().__init__(_Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults = {}  # a part of an object's name, "list" or "iam" -> the statuses to answer with, one a request
        self.extra = {}  # objects whose names no file could have -> content
        self.settings, self.grants = None, {}  # the bucket's own resource, and role -> members
        self.downloads, self.listings = [], []

    def sizes(self):
        files = {str(p.relative_to(self.root)): p.stat().st_size for p in self.root.rglob("*") if p.is_file()}
        return files | {name: len(content) for name, content in self.extra.items()}


class _Handler(QuietHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        bucket, _, rest = url.path.partition("/b/")[2].partition("/")
        name = {"o": "list", "iam": "iam"}.get(rest) or unquote(rest[2:])
        fault = next((codes for part, codes in self.server.faults.items() if part in name and codes), None)
        if fault or bucket != "runs" or not (rest or self.server.settings):
            status = fault.pop(0) if fault else 404
            self.answer(status, json.dumps({"error": {"code": status, "message": "no"}}).encode())
        elif rest in ("", "iam"):
            bindings = [{"role": role, "members": members} for role, members in self.server.grants.items()]
            self.answer(200, json.dumps({"bindings": bindings} if rest else self.server.settings).encode())
        elif rest == "o":
            self._list(dict(parse_qsl(url.query)))
        else:
            self._download(name)

    def _list(self, query):
        prefix, start = query.get("prefix", ""), int(query.get("pageToken", 0))
        self.server.listings.append(query)
        found = {}
        for name, size in self.server.sizes().items():
            if name.startswith(prefix):
                head, slash, _ = name[len(prefix) :].partition("/")
                found |= {f"{prefix}{head}/": None} if slash and "delimiter" in query else {name: size}
        page = sorted(found.items())[start : start + PAGE_SIZE]
        updated = "2026-01-02T03:04:05.678Z"
        body = {
            "items": [{"name": name, "size": str(size), "updated": updated} for name, size in page if size is not None],
            "prefixes": [name for name, size in page if size is None],
            **({"nextPageToken": str(start + PAGE_SIZE)} if start + PAGE_SIZE < len(found) else {}),
        }
        self.answer(200, json.dumps(body).encode())

    def _download(self, name):
        self.server.downloads.append(name)
        if not (self.server.extra.get(name) or (self.server.root / name).is_file()):
            return self.answer(404, json.dumps({"error": {"code": 404, "message": "no"}}).encode())
        data = self.server.extra.get(name) or (self.server.root / name).read_bytes()
        if "Range" not in self.headers:
            return self.answer(200, data)
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        part = data[int(first) : int(last) + 1 if last else None]
        return self.answer(206, part, {"Content-Range": f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"})
