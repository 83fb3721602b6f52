import errno
import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import gmv_graphdb as gmv
from gmv_graphdb.store.server.jars import Jar, download_missing_jars, read_pinned_jars
from gmv_graphdb.store.server.releases import RELEASES

CONTENT = bytes(range(256)) * 2000
JAR = Jar(hashlib.sha256(CONTENT).hexdigest(), len(CONTENT), "org/example/tool/1/tool-1.jar")
# Status, announced length and body.
VALID_RESPONSE = (200, len(CONTENT), CONTENT)
INVALID_RESPONSES = {
    "interrupted": (200, len(CONTENT), CONTENT[:1000]),
    "SHA-256": (200, len(CONTENT), CONTENT[::-1]),
    "expected": (200, 2 * len(CONTENT), 2 * CONTENT),
    "404": (404, 0, b""),
}


@pytest.fixture
def responses(monkeypatch):
    """The responses of a mirror on loopback, in order. The last one is repeated."""
    responses = []

    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            assert self.path == f"/maven/{JAR.maven_path}"
            status, length, body = responses.pop(0) if len(responses) > 1 else responses[0]
            self.send_response(status)
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as mirror:
        threading.Thread(target=mirror.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("GMV_MAVEN_URL", f"http://me:hunter2@127.0.0.1:{mirror.server_port}/maven/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield responses
        mirror.shutdown()


@pytest.mark.parametrize("cause", INVALID_RESPONSES)
def test_a_bad_download_is_explained_leaves_nothing_and_can_be_repeated(responses, tmp_path, cause):
    responses[:] = [INVALID_RESPONSES[cause]]
    with pytest.raises(gmv.Error, match=rf"tool-1\.jar.*{cause}.*GMV_MAVEN_URL") as raised:
        download_missing_jars([JAR], tmp_path)
    assert "hunter2" not in str(raised.value)
    assert list(tmp_path.glob("*.jar*")) == []
    responses[:] = [VALID_RESPONSE]
    download_missing_jars([JAR], tmp_path)
    assert (tmp_path / JAR.file_name).read_bytes() == CONTENT


def test_a_transient_error_is_retried(responses, tmp_path):
    responses[:] = [INVALID_RESPONSES["interrupted"], INVALID_RESPONSES["SHA-256"], VALID_RESPONSE]
    download_missing_jars([JAR], tmp_path)
    assert (tmp_path / JAR.file_name).read_bytes() == CONTENT


def test_only_a_corrupt_jar_is_downloaded_again(responses, tmp_path):
    (tmp_path / JAR.file_name).write_bytes(CONTENT[:-1] + b"?")
    responses[:] = [VALID_RESPONSE, INVALID_RESPONSES["404"]]
    download_missing_jars([JAR], tmp_path)
    download_missing_jars([JAR], tmp_path)
    assert (tmp_path / JAR.file_name).read_bytes() == CONTENT


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_explained(responses, tmp_path):
    responses[:] = [VALID_RESPONSE]
    (tmp_path / f"{JAR.file_name}.part").symlink_to("/dev/full")
    with pytest.raises(gmv.Error, match="GMV_CACHE") as raised:
        download_missing_jars([JAR], tmp_path)
    assert raised.value.__cause__.errno == errno.ENOSPC
    assert list(tmp_path.glob("*.jar*")) == []


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.series)
def test_each_release_is_pinned_at_its_version(release):
    jars = read_pinned_jars(release)
    assert f"org.neo4j.neo4j-{release.version}.jar" in {jar.file_name for jar in jars}
    assert len({jar.file_name for jar in jars}) == len(jars)
    assert all(re.fullmatch("[0-9a-f]{64}", jar.sha256) for jar in jars)
