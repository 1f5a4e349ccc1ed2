"""The headers that adlfs sends for a page."""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

# In pytest's process, the finalizer of adlfs would run after fsspec has stopped its event loop.
WRITE_PAGES = """
from manybuild.index.storage import BucketStorage

bucket = BucketStorage("az://container/wheels")
bucket.write_bytes("index.html", b"page")
bucket.write_bytes("index.json", b"page")
"""


@pytest.fixture
def blob_headers(monkeypatch):
    """Direct adlfs to a loopback server, and yield the headers of each Put Blob by its path."""
    headers = {}

    class Handler(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            headers[self.path] = self.headers
            self.send_response(201)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}/account"
        monkeypatch.setenv(
            "AZURE_STORAGE_CONNECTION_STRING",
            f"AccountName=account;AccountKey=a2V5;BlobEndpoint={endpoint}",
        )
        yield headers
        server.shutdown()


def test_pages_have_a_content_type_and_a_short_cache_lifetime(blob_headers):
    subprocess.run([sys.executable, "-c", WRITE_PAGES], check=True, timeout=120)
    for name, content_type in [("index.html", "text/html"), ("index.json", "application/json")]:
        headers = blob_headers[f"/account/container/wheels/{name}"]
        assert headers["x-ms-blob-content-type"] == content_type
        assert headers["x-ms-blob-cache-control"] == "max-age=60"
