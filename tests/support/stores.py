"""A real OCI registry and a real S3 server, and a small web server for what they cannot be made to do."""

import json
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from kvscope.sandbox.certificates import write_certificate
from kvscope.sandbox.installs import conda_programs
from kvscope.sandbox.processes import Process, answers, free_port
from tests.support.models import write_files

S3_KEYS = {"AWS_ACCESS_KEY_ID": "kvscope", "AWS_SECRET_ACCESS_KEY": "s3cret-of-the-tests"}


def program(name):
    return conda_programs("crane", "oras", "seaweedfs") / name


class Certificate:
    """Self-signed, for 127.0.0.1."""

    def __init__(self, folder):
        self.file, self.key = folder / "tls.crt", folder / "tls.key"
        write_certificate(certificate=self.file, key=self.key)
        self.pem = self.file.read_text()


class OciRegistry(Process):
    def __init__(self, folder):
        self.folder = folder
        (folder / "blobs").mkdir()
        self.host = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.host}"
        super().__init__(
            [program("crane"), "registry", "serve", "--address", self.host, "--disk", folder / "blobs"],
            log=folder / "crane.log",
        )
        self.wait_until(lambda: answers(f"{self.url}/v2/"))

    def run(self, name, *arguments, cwd=None):
        command, env = [program(name), *arguments], {"HOME": str(self.folder)}
        return subprocess.check_output(command, cwd=cwd, env=env, text=True).strip()

    def push(self, name, files, *, paths=None):
        """Pushes as the docs tell users to, and returns the manifest's digest."""
        folder = write_files(self.folder / name.replace(":", "/"), files)
        self.run("oras", "push", "--plain-http", f"{self.host}/{name}", *(paths or files), cwd=folder)
        return self.run("crane", "digest", f"{self.host}/{name}")


class S3Server(Process):
    """SeaweedFS, at `url` and, with `certificate`, at `tls_url`."""

    def __init__(self, folder):
        self.certificate = Certificate(folder)
        keys = {"accessKey": S3_KEYS["AWS_ACCESS_KEY_ID"], "secretKey": S3_KEYS["AWS_SECRET_ACCESS_KEY"]}
        identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        services = [
            f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        ]
        ports = {name: free_port() for name in (*services, "s3.port.https")}
        flags = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 1000,
            "volume.minFreeSpace": 0,
            "s3": "true",
            "s3.port.iceberg": 0,
            "s3.config": folder / "s3.json",
            "s3.cert.file": self.certificate.file,
            "s3.key.file": self.certificate.key,
        }
        command = [program("weed"), "server", *(f"-{name}={value}" for name, value in flags.items())]
        super().__init__(command, log=folder / "weed.log", cwd=folder)
        self.url = f"http://127.0.0.1:{ports['s3.port']}"
        self.tls_url = f"https://127.0.0.1:{ports['s3.port.https']}"
        self.client = boto3.client(
            "s3",
            endpoint_url=self.url,
            **{name.lower(): value for name, value in S3_KEYS.items()},
        )
        self.wait_until(lambda: answers(f"{self.url}/healthz") and self._takes_writes())

    def upload(self, bucket, prefix, files, **options):
        for name, content in files.items():
            self.client.put_object(Bucket=bucket, Key=f"{prefix}/{name}", Body=content, **options)

    def _takes_writes(self):
        try:
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket="probe")
            self.upload("probe", "probe", {"probe": b"x"})
        except (BotoCoreError, ClientError):
            return False
        return True


@contextmanager
def web_server(answer, *, certificate=None, address="127.0.0.1"):
    """`answer(request)` gives `(status, headers, body)`. The server has `url`, `host` and `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.requests.append(self)
            status, headers, body = answer(self)
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in {"content-length": str(len(body)), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            """`requests` is the log."""

    with ThreadingHTTPServer((address, 0), Handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate.file, certificate.key)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.requests, server.host = [], f"{address}:{server.server_port}"
        server.url = f"{'https' if certificate else 'http'}://{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
