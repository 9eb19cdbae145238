# Stands in for Kubeflow Pipelines in the sandbox. Its images do not exist.
apiVersion: v1
kind: Namespace
metadata: {name: kubeflow}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: workflows.argoproj.io}
spec:
  group: argoproj.io
  names: {kind: Workflow, plural: workflows}
  scope: Namespaced
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: pipeline-runner, namespace: kubeflow}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: workflow-controller-configmap, namespace: kubeflow}
data:
  executor: |
    imagePullPolicy: IfNotPresent
---
apiVersion: v1
kind: Secret
metadata: {name: mlpipeline-minio-artifact, namespace: kubeflow}
stringData: {accesskey: stand-in, secretkey: stand-in}
---
apiVersion: v1
kind: Secret
metadata: {name: mysql-secret, namespace: kubeflow}
stringData: {username: root, password: ""}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: mysql-pv-claim, namespace: kubeflow}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 20Gi}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: seaweedfs-pvc, namespace: kubeflow}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 20Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: mysql, namespace: kubeflow}
spec:
  replicas: 1
  selector: {matchLabels: {app: mysql}}
  template:
    metadata: {labels: {app: mysql}}
    spec:
      containers:
        - name: mysql
          image: registry.example.com/stand-in/mysql:v1
          env: [{name: MYSQL_ALLOW_EMPTY_PASSWORD, value: "true"}]
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: mysql-pv-claim}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: seaweedfs, namespace: kubeflow}
spec:
  replicas: 1
  selector: {matchLabels: {app: seaweedfs}}
  template:
    metadata: {labels: {app: seaweedfs}}
    spec:
      containers:
        - name: seaweedfs
          image: registry.example.com/stand-in/seaweedfs:v1
          env:
            - name: accesskey
              valueFrom: {secretKeyRef: {name: mlpipeline-minio-artifact, key: accesskey}}
            - name: secretkey
              valueFrom: {secretKeyRef: {name: mlpipeline-minio-artifact, key: secretkey}}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: seaweedfs-pvc}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: ml-pipeline, namespace: kubeflow}
spec:
  replicas: 1
  selector: {matchLabels: {app: ml-pipeline}}
  template:
    metadata: {labels: {app: ml-pipeline}}
    spec:
      containers:
        - name: ml-pipeline-api-server
          image: registry.example.com/stand-in/ml-pipeline:v1
          env:
            - name: DBCONFIG_MYSQLCONFIG_PASSWORD
              valueFrom: {secretKeyRef: {name: mysql-secret, key: password}}
            - name: OBJECTSTORECONFIG_SECRETACCESSKEY
              valueFrom: {secretKeyRef: {name: mlpipeline-minio-artifact, key: secretkey}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: ml-pipeline-ui, namespace: kubeflow}
spec:
  replicas: 1
  selector: {matchLabels: {app: ml-pipeline-ui}}
  template:
    metadata: {labels: {app: ml-pipeline-ui}}
    spec:
      containers:
        - name: ml-pipeline-ui
          image: registry.example.com/stand-in/ml-pipeline-ui:v1
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: workflow-controller, namespace: kubeflow}
spec:
  replicas: 1
  selector: {matchLabels: {app: workflow-controller}}
  template:
    metadata: {labels: {app: workflow-controller}}
    spec:
      containers:
        - name: workflow-controller
          image: registry.example.com/stand-in/workflow-controller:v1
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: cache-deployer-deployment, namespace: kubeflow}
spec:
  replicas: 1
  selector: {matchLabels: {app: cache-deployer}}
  template:
    metadata: {labels: {app: cache-deployer}}
    spec:
      containers:
        - name: main
          image: registry.example.com/stand-in/cache-deployer-deployment:v1
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: cache-server, namespace: kubeflow}
spec:
  replicas: 1
  selector: {matchLabels: {app: cache-server}}
  template:
    metadata: {labels: {app: cache-server}}
    spec:
      containers:
        - name: server
          image: registry.example.com/stand-in/cache-server:v1
      volumes:
        - {name: cert, secret: {secretName: webhook-server-tls}}
---
apiVersion: v1
kind: Service
metadata: {name: ml-pipeline, namespace: kubeflow}
spec:
  selector: {app: ml-pipeline}
  ports: [{name: http, port: 8888, targetPort: 8888}]
---
apiVersion: v1
kind: Service
metadata: {name: ml-pipeline-ui, namespace: kubeflow}
spec:
  selector: {app: ml-pipeline-ui}
  ports: [{name: http, port: 80, targetPort: 3000}]
---
apiVersion: v1
kind: Service
metadata: {name: cache-server, namespace: kubeflow}
spec:
  selector: {app: cache-server}
  ports: [{name: https, port: 443, targetPort: 8443}]
