apiVersion: jobcache.dev/v1alpha1
kind: JobCache
metadata:
  name: embed
spec:
  hubCache: true
  files:
    - uri: hf://sentence-transformers/all-MiniLM-L6-v2
      name: model
      fetchPolicy: Streaming   # a pod on a cold node imports PyTorch while the weights come
      include: ["*.json", "*.txt", model.safetensors]   # the repository has the weights in other formats too
  archives:
    - uri: https://files.example.org/embed-env.tar.zst#env
  prefetch: {}   # every node, new ones too; narrow it with nodeSelector or nodeCount
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: embed
spec:
  replicas: 1
  selector:
    matchLabels: {app: embed}
  template:
    metadata:
      labels:
        app: embed
        jobcache.dev/use: embed
    spec:
      containers:
        - name: server
          image: debian:stable-slim
          command: [/jobcache/env/bin/python, /app/serve.py]
          volumeMounts:
            - {name: app, mountPath: /app}
          readinessProbe:   # the server listens once the model is loaded
            tcpSocket: {port: 8000}
            periodSeconds: 1
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 5
      volumes:
        - name: app
          configMap: {name: embed}
---
apiVersion: v1
kind: Service
metadata:
  name: embed
spec:
  selector: {app: embed}
  ports:
    - port: 8000
