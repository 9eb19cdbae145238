# Stands in for the GPU Operator in the sandbox. Its images do not exist.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: clusterpolicies.nvidia.com}
spec:
  group: nvidia.com
  names: {kind: ClusterPolicy, plural: clusterpolicies}
  scope: Cluster
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
      subresources: {status: {}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: nvidiadrivers.nvidia.com}
spec:
  group: nvidia.com
  names: {kind: NVIDIADriver, plural: nvidiadrivers}
  scope: Cluster
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
      subresources: {status: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gpu-operator, namespace: gpu-operator}
spec:
  replicas: 1
  selector: {matchLabels: {app: gpu-operator, app.kubernetes.io/component: gpu-operator}}
  template:
    metadata: {labels: {app: gpu-operator, app.kubernetes.io/component: gpu-operator}}
    spec:
      containers:
        - name: gpu-operator
          image: registry.example.com/stand-in/gpu-operator:v1
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gpu-operator-node-feature-discovery-master, namespace: gpu-operator}
spec:
  replicas: 1
  selector: {matchLabels: {app.kubernetes.io/name: node-feature-discovery, role: master}}
  template:
    metadata: {labels: {app.kubernetes.io/name: node-feature-discovery, role: master}}
    spec:
      containers:
        - name: master
          image: registry.example.com/stand-in/node-feature-discovery:v1
---
apiVersion: nvidia.com/v1
kind: ClusterPolicy
metadata: {name: cluster-policy}
spec:
  operator: {runtimeClass: nvidia}
  cdi: {enabled: true}
  mig: {strategy: single}
  daemonsets:
    tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  driver:
    enabled: true
    repository: registry.example.com/stand-in
    image: driver
    version: 580.105.08
    upgradePolicy: {autoUpgrade: true}
  toolkit:
    enabled: true
    repository: registry.example.com/stand-in
    image: container-toolkit
    version: v1
  devicePlugin:
    enabled: true
    repository: registry.example.com/stand-in
    image: device-plugin
    version: v1
  migManager:
    enabled: true
    repository: registry.example.com/stand-in
    image: mig-manager
    version: v1
    config: {default: all-disabled}
  validator:
    repository: registry.example.com/stand-in
    image: validator
    version: v1
