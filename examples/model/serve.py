"""Answers a POST of a JSON list of sentences with their embeddings."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer

from sentence_transformers import SentenceTransformer

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        sentences = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(model.encode(sentences).tolist()).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


HTTPServer(("", 8000), Handler).serve_forever()
