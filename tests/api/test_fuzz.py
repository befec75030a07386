import re
import subprocess
import sys
from pathlib import Path


def test_no_request_made_from_the_openapi_document_gets_a_5xx(replica, tmp_path):
    server = replica()
    options = "--checks not_a_server_error --phases coverage,fuzzing --max-examples 25 --seed 1"
    options += " --exclude-path /debug/profile"  # which takes as many seconds as it is asked to
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    done = subprocess.run(
        [*command, *options.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-6000:]
    assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 500
    assert server.metric("requests_total", outcome="completed") > 20
    assert "Traceback" not in server.log
