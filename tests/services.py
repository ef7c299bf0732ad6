"""Stand-ins for the services that a claim uses: a real `openssl ts` authority, and a beacon."""

import hashlib
import json
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from py_arkworks_bls12381 import G1Point, G2Point, Scalar

from certmark.claim.beacon import DOMAIN

SETTINGS = """
[req]
distinguished_name = names
[names]
[root]
basicConstraints = critical, CA:true
keyUsage = critical, keyCertSign
[stamping]
extendedKeyUsage = critical, timeStamping
[tsa]
default_tsa = local
[local]
serial = serial
signer_cert = signer.pem
signer_key = signer.key
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256
accuracy = secs:1
ess_cert_id_alg = sha256
"""


class Authority:
    def __init__(self, folder):
        folder.mkdir()
        self.folder, self.root = folder, folder / "root.pem"
        (folder / "settings").write_text(SETTINGS)
        new = "req -config settings -x509 -days 36500 -nodes -newkey rsa:2048"
        self._openssl(f"{new} -subj /CN=root -extensions root -keyout root.key -out root.pem")
        self._openssl(
            f"{new} -subj /CN=signer -extensions stamping -keyout signer.key -out signer.pem "
            "-CA root.pem -CAkey root.key"
        )

    def _openssl(self, words):
        subprocess.run(
            ["openssl", *words.split()], cwd=self.folder, check=True, capture_output=True
        )

    def reply(self, request):
        """The file with its reply."""
        (self.folder / "request").write_bytes(request)
        self._openssl("ts -reply -config settings -queryfile request -out reply")
        return self.folder / "reply"

    def sign_as_data(self, content):
        (self.folder / "data").write_bytes(content)
        signer = "-signer signer.pem -inkey signer.key"
        self._openssl(
            f"cms -sign -binary -nodetach -md sha256 -in data {signer} -outform DER -out cms"
        )
        return (self.folder / "cms").read_bytes()


class LocalBeacon:
    """Unlike a real one, it will sign a round before its time."""

    def __init__(self, path, secret=1234567):
        self.secret, self.info = Scalar(secret), path
        key = bytes((G2Point() * self.secret).to_compressed_bytes()).hex()
        facts = {"genesis_time": 1700000000, "period": 3, "schemeID": "bls-unchained-g1-rfc9380"}
        path.write_text(json.dumps({"public_key": key} | facts))

    def signature(self, number):
        point = G1Point.hash_to_curve(hashlib.sha256(number.to_bytes(8, "big")).digest(), DOMAIN)
        return bytes((point * self.secret).to_compressed_bytes()).hex()

    def pulse(self, number):
        path = self.info.with_name(f"round-{number}")
        path.write_text(json.dumps({"round": number, "signature": self.signature(number)}))
        return path


@contextmanager
def on_loopback(answer):
    """Serves `answer(path, body)`, and yields the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = answer(self.path, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
