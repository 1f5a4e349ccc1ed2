"""A loopback server with PyPI's rules for tokens and uploads, and the CI systems' OIDC issuers.

The rules and their order are those of warehouse's oidc/views.py and forklift/legacy.py.
"""

import base64
import email.parser
import email.policy
import hashlib
import json
import secrets
import threading
import time
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

from packaging.utils import canonicalize_name
from packaging.version import Version
lazy import jwt
lazy from cryptography import x509
lazy from cryptography.hazmat.primitives import hashes
lazy from cryptography.hazmat.primitives.asymmetric import ec

from manybuild.publish import attestations, pypi_rules

TOKEN_LIFETIME_SECONDS = 900


class RequestError(Exception):
    """The arguments are the status code and the message."""


@dataclass
class StoredFile:
    version: Version
    sha256: str
    size: int
    upload_time: datetime
    is_attested: bool = False


@dataclass
class StoredProject:
    has_publisher: bool = True
    status: str = "active"
    max_file_size: int = 100 << 20
    max_total_size: int = 10 << 30
    files: dict[str, StoredFile] = field(default_factory=dict)


@dataclass
class UploadToken:
    projects: set[str] | None  # None is the whole account.
    expiry: float = float("inf")
    is_trusted: bool = False


class PyPIServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.projects, self.tokens = {}, {}
        self.pending_project = None  # A workflow has one pending publisher at most.
        self._jwt_key = jwt.Key.load(secrets.token_bytes(32), "HS256")
        self.used_token_ids, self.uploads = set(), []
        self.clock, self.upload_seconds = 0, 0

    def issue_identity_token(self, audience):
        now = int(time.time())
        claims = {"iss": self.url, "sub": "release", "aud": audience, "iat": now, "exp": now + 3600}
        return jwt.encode(claims | {"jti": secrets.token_hex()}, self._jwt_key)

    def get_github_variables(self):
        return {
            "GITHUB_ACTIONS": "true",
            "ACTIONS_ID_TOKEN_REQUEST_URL": f"{self.url}/github-token?api-version=2.0",
            "ACTIONS_ID_TOKEN_REQUEST_TOKEN": "request-token",
        }

    def get_gitlab_variables(self, id_tokens):
        tokens = {name: self.issue_identity_token(spec["aud"]) for name, spec in id_tokens.items()}
        return {"GITHUB_ACTIONS": "", "GITLAB_CI": "true", "CI_SERVER_HOST": "gitlab.com"} | tokens

    def mint_token(self, identity_token):
        token_id = jwt.decode(identity_token, self._jwt_key, ["HS256"], audience="pypi")["jti"]
        if self.pending_project:
            self.projects[self.pending_project], self.pending_project = StoredProject(), None
        if token_id in self.used_token_ids:
            raise RequestError(422, "invalid-reuse-token")
        if not (names := {name for name, p in self.projects.items() if p.has_publisher}):
            raise RequestError(422, "invalid-publisher")
        self.used_token_ids.add(token_id)
        token = f"pypi-{secrets.token_hex()}"
        self.tokens[token] = UploadToken(names, self.clock + TOKEN_LIFETIME_SECONDS, True)
        return {"token": token}

    def render_project(self, name):
        if not (project := self.projects.get(name)):
            raise RequestError(404, "Not Found")
        files = [
            {
                "filename": filename,
                "url": f"/files/{filename}",
                "hashes": {"sha256": file.sha256},
                "size": file.size,
                "upload-time": f"{file.upload_time:%Y-%m-%dT%H:%M:%S.%fZ}",
            }
            for filename, file in project.files.items()
        ]
        return {"project-status": {"status": project.status}, "files": files}

    def upload_file(self, password, form):
        fields = {name: part.get_payload(decode=True) for name, part in form.items()}
        filename, content = form["content"].get_filename(), fields["content"]
        name, version = (
            canonicalize_name(fields["name"].decode()),
            Version(fields["version"].decode()),
        )
        self.clock += self.upload_seconds if content else 0
        token = self.tokens.get(password)
        if not token or self.clock >= token.expiry:
            raise RequestError(403, "Invalid or non-existent authentication information.")
        if version.local:
            raise RequestError(400, "Local versions are not allowed.")
        if name not in self.projects and token.is_trusted:
            raise RequestError(400, "Non-user identities cannot create new projects.")
        project = self.projects.get(name, StoredProject(has_publisher=False))
        if project.status != "active" or not (token.projects is None or name in token.projects):
            raise RequestError(403, f"The token is not valid for project {name!r}.")
        if len(content) > project.max_file_size:
            raise RequestError(400, "File too large.")
        if len(content) + sum(f.size for f in project.files.values()) > project.max_total_size:
            raise RequestError(400, "Project size too large.")
        sha256, now = hashlib.sha256(content).hexdigest(), datetime.now(UTC)
        if sha256 != fields["sha256_digest"].decode():
            raise RequestError(400, "The digest does not match the file.")
        if filename in project.files:
            raise RequestError(400, "File already exists.")
        release = {n: file for n, file in project.files.items() if file.version == version}
        if any(now - file.upload_time > timedelta(days=14) for file in release.values()):
            raise RequestError(400, "The release is older than 14 days.")
        if fields["filetype"] == b"sdist":
            if any(other.endswith(".tar.gz") for other in release):
                raise RequestError(400, "The release has an sdist.")
            if filename != f"{name.replace('-', '_')}-{version}.tar.gz":
                raise RequestError(400, "The file name is not normalized.")
        if is_attested := "attestations" in fields:
            if not token.is_trusted:
                raise RequestError(400, "Attestations require trusted publishing.")
            (attestation,) = json.loads(fields["attestations"])
            _verify_attestation(attestation, filename, sha256)
        project.files[filename] = StoredFile(version, sha256, len(content), now, is_attested)
        self.projects[name] = project
        self.uploads.append(filename)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reason = 200, "OK"
        try:
            document = self._route_request(urlsplit(self.path), body)
        except RequestError as error:
            status, reason = error.args
            document = {"errors": [{"code": reason, "description": reason}]}
        content = json.dumps(document).encode()
        self.send_response(status, reason)
        self.send_header("Content-Type", "application/vnd.pypi.simple.v1+json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def _route_request(self, url, body):
        server, authorization = self.server, self.headers.get("Authorization", "")
        match url.path.strip("/").split("/"):
            case ["github-token"] if authorization == "bearer request-token":
                return {"value": server.issue_identity_token(parse_qs(url.query)["audience"][0])}
            case ["_", "oidc", "audience"]:
                return {"audience": "pypi"}
            case ["_", "oidc", "mint-token"]:
                return server.mint_token(json.loads(body)["token"])
            case ["_", "oidc", "burn-token"]:
                del server.tokens[json.loads(body)["token"]]
                return {}
            case ["simple", name] if "v1+json" in self.headers["Accept"]:
                return server.render_project(name)
            case ["legacy"]:
                header = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
                message = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(
                    header + body
                )
                parts = message.iter_parts()
                form = {
                    part.get_param("name", header="content-disposition"): part for part in parts
                }
                credentials = base64.b64decode(authorization.removeprefix("Basic ")).decode()
                return server.upload_file(credentials.removeprefix("__token__:"), form)
        raise RequestError(404, "Not Found")


@contextmanager
def serve_pypi():
    with PyPIServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()


def _verify_attestation(attestation, filename, sha256):
    """Check the statement and its DSSE signature, but no certificate chain or log entry."""
    statement, signature = (
        base64.b64decode(attestation["envelope"][key]) for key in ("statement", "signature")
    )
    certificate = base64.b64decode(attestation["verification_material"]["certificate"])
    payload = b"DSSEv1 28 application/vnd.in-toto+json %d %b" % (len(statement), statement)
    public_key = x509.load_der_x509_certificate(certificate).public_key()
    public_key.verify(signature, payload, ec.ECDSA(hashes.SHA256()))
    claims = json.loads(statement)
    assert claims["predicateType"] == "https://docs.pypi.org/attestations/publish/v1"
    assert claims["subject"] == [{"name": filename, "digest": {"sha256": sha256}}]


class _OfflineSigner:
    """Replaces Sigstore's services: a self-signed certificate, and an empty log entry."""

    def sign_dsse(self, statement):
        from sigstore import dsse

        key, name, now = ec.generate_private_key(ec.SECP256R1()), x509.Name([]), datetime.now(UTC)
        builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now)
        return SimpleNamespace(
            signing_certificate=builder.sign(key, hashes.SHA256()),
            log_entry=SimpleNamespace(_inner=SimpleNamespace(to_dict=dict)),
            _inner=SimpleNamespace(dsse_envelope=dsse._sign(key, statement)._inner),
        )


def redirect_services(url, set_attribute=setattr):
    """Make this process use the server at `url` as PyPI, and sign without Sigstore's services."""
    set_attribute(pypi_rules, "UPLOAD_URLS", {"pypi": f"{url}/legacy/"})
    set_attribute(pypi_rules, "INDEX_URLS", {"127.0.0.1": f"{url}/simple/"})
    context = SimpleNamespace(signer=lambda identity: nullcontext(_OfflineSigner()))
    set_attribute(attestations, "ClientTrustConfig", SimpleNamespace(production=SimpleNamespace))
    set_attribute(
        attestations, "SigningContext", SimpleNamespace(from_trust_config=lambda _: context)
    )
