# Trainer v2: one GPU, through the queue. It has no pod until Kueue admits it.
# Like every example, it goes into your team's namespace. Without a team, give kubectl `-n ml-jobs`.
#   kubectl logs -l jobset.sigs.k8s.io/jobset-name=fit-a-line
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: fit-a-line
  labels:
    kueue.x-k8s.io/queue-name: gpu-queue
    kueue.x-k8s.io/max-exec-time-seconds: "3600"
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    # For GPUs before Turing, such as a GTX 1080 or a V100, write cuda12.6.
    image: docker.io/pytorch/pytorch:2.7.1-cuda12.8-cudnn9-runtime
    numNodes: 1
    numProcPerNode: 1 # A number: "1" in quotes is refused.
    resourcesPerNode:
      requests: {cpu: 500m, memory: 2Gi}
      limits: {nvidia.com/gpu: 1}
    command:
      - python
      - -c
      - |
        import torch

        model = torch.nn.Linear(1, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        x = torch.linspace(-1, 1, 64).unsqueeze(1).cuda()
        for _ in range(200):
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(x), 3 * x + 1)
            loss.backward()
            optimizer.step()
        print("loss", loss.item())
