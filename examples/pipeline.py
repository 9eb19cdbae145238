"""A pipeline that trains on a GPU through the queue, and fails when the training does.

The SDK pins many packages, so give it an environment of its own:

    python3 -m venv kfp && kfp/bin/pip install kfp==2.17.0
    kfp/bin/python pipeline.py pipeline.yaml

Then upload pipeline.yaml in the UI, or pass it to `kfp.Client().create_run_from_pipeline_package`.

With the parameter `gpus` set to 0, it trains on a CPU.

The step is a container component, so it runs without internet too. A step that you write with
`dsl.component` installs kfp from PyPI as it starts. Without internet, give that decorator your
`pip_index_urls`, or an image that has kfp and `install_kfp_package=False`.
"""

import inspect
import sys

from kfp import compiler, dsl

IMAGE = "docker.io/pytorch/pytorch:2.7.1-cuda12.8-cudnn9-runtime"
SCRIPT = """
import sys

import torch

device = sys.argv[1]
model = torch.nn.Linear(1, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.linspace(-1, 1, 64).unsqueeze(1).to(device)
for _ in range(200):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(x), 3 * x + 1)
    loss.backward()
    optimizer.step()
print("loss", loss.item())
"""


def run_job(namespace: str, queue: str, image: str, script: str, gpus: str, log: str) -> None:
    """Create a PyTorchJob, wait for its end, and write its log to the file `log`."""
    # The step gets this function's source alone, so its imports are inside it.
    import json
    import os
    import ssl
    import time
    import urllib.error
    import urllib.request
    from pathlib import Path

    account = Path("/var/run/secrets/kubernetes.io/serviceaccount")
    tls = ssl.create_default_context(cafile=account / "ca.crt")
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    jobs = f"{server}/apis/kubeflow.org/v1/namespaces/{namespace}/pytorchjobs"
    pods = f"{server}/api/v1/namespaces/{namespace}/pods"

    def call(url, body=None, parse=json.loads):
        token = (account / "token").read_text()  # Read each time: it is renewed while we wait.
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
        try:
            with urllib.request.urlopen(request, context=tls, timeout=60) as answer:
                return parse(answer.read())
        except urllib.error.HTTPError as error:
            raise RuntimeError(error.read().decode()) from None

    container = {
        "name": "pytorch",
        "image": image,
        "command": ["python", "-c", script, "cuda" if int(gpus) else "cpu"],
        "resources": {
            "requests": {"cpu": "500m", "memory": "2Gi"},
            "limits": {"nvidia.com/gpu": gpus},
        },
    }
    pod = {
        "metadata": {"annotations": {"sidecar.istio.io/inject": "false"}},
        "spec": {"containers": [container]},
    }
    master = {"replicas": 1, "restartPolicy": "Never", "template": pod}
    job = {
        "apiVersion": "kubeflow.org/v1",
        "kind": "PyTorchJob",
        # A new name for each run, or the second would find the first one's job.
        "metadata": {"generateName": "train-", "labels": {"kueue.x-k8s.io/queue-name": queue}},
        "spec": {"pytorchReplicaSpecs": {"Master": master}},
    }
    name = call(f"{jobs}?fieldValidation=Strict", job)["metadata"]["name"]
    print(f"Created PyTorchJob {namespace}/{name}", flush=True)
    while True:
        conditions = call(f"{jobs}/{name}").get("status", {}).get("conditions") or []
        holding = {found["type"]: found for found in conditions if found["status"] == "True"}
        if "Failed" in holding:
            raise RuntimeError(f"PyTorchJob {name} failed: {holding['Failed'].get('message')}")
        if "Succeeded" in holding:
            Path(log).write_bytes(call(f"{pods}/{name}-master-0/log", parse=bytes))
            return
        time.sleep(2)


STEP = f"import sys\n{inspect.getsource(run_job)}\nrun_job(*sys.argv[1:])"


@dsl.container_component
def train(
    namespace: str, queue: str, image: str, script: str, gpus: int, log: dsl.Output[dsl.Artifact]
):
    return dsl.ContainerSpec(
        image="docker.io/library/python:3.12.8-slim",
        command=["python", "-c", STEP],
        args=[namespace, queue, image, script, gpus, log.path],
    )


@dsl.pipeline(name="queued-training")
def queued_training(
    namespace: str = "ml-jobs",
    queue: str = "gpu-queue",
    image: str = IMAGE,
    gpus: int = 1,
):
    step = train(namespace=namespace, queue=queue, image=image, script=SCRIPT, gpus=gpus)
    # A cached step would be green without training anything.
    step.set_caching_options(False)


if __name__ == "__main__":
    compiler.Compiler().compile(queued_training, (sys.argv[1:] or ["pipeline.yaml"])[0])
