"""Which files pin a model, and a cached model while the Hub is down."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest

import attnflow
from attnflow.attention.checkpoints.hub import pin
from support.models import TEXTS

COMMIT = "c0ffee" * 6 + "abcd"
EMBEDDER = {
    "modules.json": [{"path": ""}, {"path": "pool"}],
    "pool/config.json": {"pooling_mode": "mean"},
    "sentence_bert_config.json": {"max_seq_length": 16},
    "config_sentence_transformers.json": {"similarity_fn_name": "cosine"},
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pool").mkdir()
    (tmp_path / "config.json").write_text("{}")
    return tmp_path


@pytest.mark.parametrize("name", EMBEDDER)
def test_an_embedding_models_own_files_are_part_of_its_hash(folder, name):
    for each, saved in EMBEDDER.items():
        (folder / each).write_text(json.dumps(saved))
    pinned = pin(str(folder), None)
    (folder / name).write_text(json.dumps(EMBEDDER[name], indent=1))
    with pytest.raises(attnflow.ModelError, match="have changed"):
        pinned.verify()


def test_any_other_folder_keeps_the_hash_that_stored_runs_have(folder):
    for name in ("pool/config.json", "vocab.txt", "notes.json"):
        (folder / name).write_text("{}")
    digest = hashlib.sha256(b"{}").hexdigest()
    listed = f"config.json {digest}\nvocab.txt {digest}\n".encode()
    assert pin(str(folder), None).revision == f"sha256:{hashlib.sha256(listed).hexdigest()[:40]}"


@pytest.mark.slow
def test_a_cached_model_asks_a_hub_that_is_down_only_once(tiny, tmp_path):
    """Each further request would be retried for 23 s."""
    asked = []

    class Down(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_error(503)

        do_GET = do_HEAD

    cached = Path("cache/models--someone--tiny")
    shutil.copytree(tiny, cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    program = (
        "import attnflow, attnflow.attention.checkpoints.hub as hub; hub._TRUSTED_SECONDS = 1e12\n"
        f"print(attnflow.analyze({TEXTS[0]!r}, 'someone/tiny', heads=0).max_flow[0])"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Down) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        variables |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HOME": str(tmp_path / "home")}
        done = subprocess.run(
            [sys.executable, "-c", program], env=os.environ | variables, capture_output=True
        )
        hub.shutdown()
    assert done.returncode == 0, done.stderr.decode()
    expected = attnflow.analyze(TEXTS[0], tiny, heads=0).max_flow[0]
    assert float(done.stdout) == pytest.approx(expected)
    assert [path for path in asked if "someone" in path] == [
        "/someone/tiny/resolve/main/config.json"
    ]
