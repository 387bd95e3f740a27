"""An HTTP server for sentence embeddings that compiles before it listens, and never while it serves.

python embedding_server.py [MODEL] [--port 8000]
curl localhost:8000/embed -d '{"texts": ["A JIT for PyTorch."]}'
"""

import argparse
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModel, AutoTokenizer

import framejit

MOST_TEXTS, MOST_TOKENS, MOST_BYTES = 64, 256, 1 << 20


class Embedder:
    def __init__(self, name: str) -> None:
        self.tokenizer, self.tokenizer_lock = AutoTokenizer.from_pretrained(name), threading.Lock()
        self.model = framejit.jit(AutoModel.from_pretrained(name).eval(), dynamic=True)
        # A size of 1 gets a version of its own, so these four cover every batch.
        for texts in (["a b c", "a b c d e"], ["a b c"], ["a", "a"], ["a"]):
            self(texts)
        framejit.set_on_miss(self.model, "eager")

    @torch.inference_mode()
    def __call__(self, texts: list[str]) -> list[list[float]]:
        with self.tokenizer_lock:  # a call changes its settings
            batch = self.tokenizer(texts, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt")
        mask = batch["attention_mask"][..., None]
        sums = (self.model(**batch).last_hidden_state * mask).sum(1)
        return torch.nn.functional.normalize(sums).tolist()


def read_texts(body: bytes) -> list[str]:
    request = json.loads(body)
    texts = request.get("texts") if isinstance(request, dict) else None
    if not isinstance(texts, list) or not 1 <= len(texts) <= MOST_TEXTS:
        raise ValueError(f'send {{"texts": [...]}} with 1 to {MOST_TEXTS} texts')
    if not all(isinstance(text, str) and text.encode().strip() for text in texts):
        raise ValueError("each text must be a string that is not empty")
    return texts


def make_server(embedder: Embedder, port: int) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_POST(self) -> None:
            length = self.headers.get("Content-Length", "")
            if self.path != "/embed":
                return self.answer(404, error="POST to /embed")
            if not length.isdecimal() or len(length) > 9 or int(length) > MOST_BYTES:
                return self.answer(413, error=f"give a Content-Length of at most {MOST_BYTES}")
            try:
                texts = read_texts(self.rfile.read(int(length)))
            except (ValueError, RecursionError) as error:
                return self.answer(400, error=str(error))
            return self.answer(200, embeddings=embedder(texts))

        def answer(self, status: int, **fields: object) -> None:
            body = json.dumps(fields).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    with make_server(Embedder(options.model), options.port) as server:
        print(f"listening on http://127.0.0.1:{server.server_port}/embed", flush=True)
        server.serve_forever()
