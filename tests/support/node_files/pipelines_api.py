"""Stands in for the runs of Pipelines' API. It runs a pipeline's one step as a process.

While /run/skip-steps exists, it calls a run a success without running anything.
It listens on loopback only: as under Pipelines' NetworkPolicy, the API server cannot reach it.
"""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

ENVIRONMENT = {
    **os.environ,
    "KUBERNETES_SERVICE_HOST": "10.96.0.1",
    "KUBERNETES_SERVICE_PORT": "443",
}
runs = {}


class Runs(BaseHTTPRequestHandler):
    def do_POST(self):
        run = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        [executor] = run["pipeline_spec"]["deploymentSpec"]["executors"].values()
        step = [
            sys.executable,
            *executor["container"]["command"][1:],
            *executor["container"]["args"],
        ]
        step = ["true"] if Path("/run/skip-steps").exists() else step
        runs[run["display_name"]] = subprocess.Popen(step, env=ENVIRONMENT)
        self.answer({"run_id": run["display_name"]})

    def do_GET(self):
        if step := runs.get(self.path.rpartition("/")[2]):
            self.answer({"state": {None: "RUNNING", 0: "SUCCEEDED"}.get(step.poll(), "FAILED")})
        else:
            self.answer({"runs": [{"run_id": name, "display_name": name} for name in runs]})

    def do_DELETE(self):
        runs.pop(self.path.rpartition("/")[2]).kill()
        self.answer({})

    def answer(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


HTTPServer(("127.0.0.1", 8888), Runs).serve_forever()
