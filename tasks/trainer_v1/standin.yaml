# Stands in for Kubeflow Trainer v1 in the sandbox. Its images do not exist.
apiVersion: v1
kind: Namespace
metadata: {name: kubeflow}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: pytorchjobs.kubeflow.org}
spec:
  group: kubeflow.org
  names: {kind: PyTorchJob, plural: pytorchjobs}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
      subresources: {status: {}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: tfjobs.kubeflow.org}
spec:
  group: kubeflow.org
  names: {kind: TFJob, plural: tfjobs}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
      subresources: {status: {}}
---
apiVersion: v1
kind: Secret
metadata: {name: training-operator-webhook-cert, namespace: kubeflow}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: training-operator, namespace: kubeflow}
spec:
  replicas: 1
  selector: {matchLabels: {control-plane: kubeflow-training-operator}}
  template:
    metadata: {labels: {control-plane: kubeflow-training-operator}}
    spec:
      containers:
        - name: training-operator
          image: registry.example.com/stand-in/training-operator:v1
      volumes:
        - {name: cert, secret: {secretName: training-operator-webhook-cert}}
---
apiVersion: v1
kind: Service
metadata: {name: training-operator, namespace: kubeflow}
spec:
  selector: {control-plane: kubeflow-training-operator}
  ports: [{name: https, port: 443, targetPort: 9443}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: validator.training-operator.kubeflow.org}
webhooks:
  - name: validator.pytorchjob.training-operator.kubeflow.org
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    clientConfig:
      service:
        name: training-operator
        namespace: kubeflow
        path: /validate-kubeflow-org-v1-pytorchjob
    rules:
      - apiGroups: [kubeflow.org]
        apiVersions: [v1]
        resources: [pytorchjobs]
        operations: [CREATE, UPDATE]
  - name: validator.tfjob.training-operator.kubeflow.org
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    clientConfig:
      service:
        name: training-operator
        namespace: kubeflow
        path: /validate-kubeflow-org-v1-tfjob
    rules:
      - apiGroups: [kubeflow.org]
        apiVersions: [v1]
        resources: [tfjobs]
        operations: [CREATE, UPDATE]
