# Stands in for Kubeflow Trainer v2 and JobSet in the sandbox. Its images do not exist.
apiVersion: v1
kind: Namespace
metadata: {name: kubeflow-system}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: clustertrainingruntimes.trainer.kubeflow.org}
spec:
  group: trainer.kubeflow.org
  names: {kind: ClusterTrainingRuntime, plural: clustertrainingruntimes}
  scope: Cluster
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: trainingruntimes.trainer.kubeflow.org}
spec:
  group: trainer.kubeflow.org
  names: {kind: TrainingRuntime, plural: trainingruntimes}
  scope: Namespaced
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: trainjobs.trainer.kubeflow.org}
spec:
  group: trainer.kubeflow.org
  names: {kind: TrainJob, plural: trainjobs}
  scope: Namespaced
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
      subresources: {status: {}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: jobsets.jobset.x-k8s.io}
spec:
  group: jobset.x-k8s.io
  names: {kind: JobSet, plural: jobsets}
  scope: Namespaced
  versions:
    - name: v1alpha2
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
      subresources: {status: {}}
  conversion:
    strategy: Webhook
    webhook:
      conversionReviewVersions: [v1]
      clientConfig:
        service: {name: jobset-webhook-service, namespace: kubeflow-system, path: /convert}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: kubeflow-trainer-controller-manager, namespace: kubeflow-system}
---
apiVersion: v1
kind: Secret
metadata: {name: kubeflow-trainer-webhook-cert, namespace: kubeflow-system}
---
apiVersion: v1
kind: Secret
metadata: {name: jobset-webhook-server-cert, namespace: kubeflow-system}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: kubeflow-trainer-controller-manager, namespace: kubeflow-system}
spec:
  replicas: 1
  selector: {matchLabels: {app.kubernetes.io/name: trainer, app.kubernetes.io/component: manager}}
  template:
    metadata: {labels: {app.kubernetes.io/name: trainer, app.kubernetes.io/component: manager}}
    spec:
      serviceAccountName: kubeflow-trainer-controller-manager
      containers:
        - name: manager
          image: registry.example.com/stand-in/kubeflow-trainer-controller-manager:v1
      volumes:
        - {name: cert, secret: {secretName: kubeflow-trainer-webhook-cert}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: jobset-controller-manager, namespace: kubeflow-system}
spec:
  replicas: 1
  selector: {matchLabels: {app.kubernetes.io/name: jobset, control-plane: controller-manager}}
  template:
    metadata: {labels: {app.kubernetes.io/name: jobset, control-plane: controller-manager}}
    spec:
      containers:
        - name: manager
          image: registry.example.com/stand-in/jobset-controller-manager:v1
      volumes:
        - {name: cert, secret: {secretName: jobset-webhook-server-cert}}
---
apiVersion: v1
kind: Service
metadata: {name: kubeflow-trainer-controller-manager, namespace: kubeflow-system}
spec:
  selector: {app.kubernetes.io/name: trainer, app.kubernetes.io/component: manager}
  ports: [{name: https, port: 443, targetPort: 9443}]
---
apiVersion: v1
kind: Service
metadata: {name: jobset-webhook-service, namespace: kubeflow-system}
spec:
  selector: {app.kubernetes.io/name: jobset, control-plane: controller-manager}
  ports: [{name: https, port: 443, targetPort: 9443}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: validator.trainer.kubeflow.org}
webhooks:
  - name: validator.clustertrainingruntime.trainer.kubeflow.org
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    clientConfig:
      service:
        name: kubeflow-trainer-controller-manager
        namespace: kubeflow-system
        path: /validate-trainer-kubeflow-org-v1alpha1-clustertrainingruntime
    rules:
      - apiGroups: [trainer.kubeflow.org]
        apiVersions: [v1alpha1]
        resources: [clustertrainingruntimes]
        operations: [CREATE, UPDATE]
  - name: validator.trainjob.trainer.kubeflow.org
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    clientConfig:
      service:
        name: kubeflow-trainer-controller-manager
        namespace: kubeflow-system
        path: /validate-trainer-kubeflow-org-v1alpha1-trainjob
    rules:
      - apiGroups: [trainer.kubeflow.org]
        apiVersions: [v1alpha1]
        resources: [trainjobs]
        operations: [CREATE, UPDATE]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: jobset-validating-webhook-configuration}
webhooks:
  - name: vjobset.kb.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    clientConfig:
      service:
        name: jobset-webhook-service
        namespace: kubeflow-system
        path: /validate-jobset-x-k8s-io-v1alpha2-jobset
    rules:
      - apiGroups: [jobset.x-k8s.io]
        apiVersions: [v1alpha2]
        resources: [jobsets]
        operations: [CREATE, UPDATE]
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata: {name: torch-distributed, labels: {trainer.kubeflow.org/framework: torch}}
spec:
  mlPolicy: {numNodes: 1, torch: {}}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata: {labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}}
            spec:
              template:
                spec:
                  containers: [{name: node, image: "registry.example.com/stand-in/torch:v1"}]
