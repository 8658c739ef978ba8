# examples/python/serve_gpt2.py as the tenant vision. The first pod on a node loads the weights into the pool. Its
# neighbours, and the pods that replace it, attach to them.
#
# Build the image from the Containerfile beside this file. The claim `models` holds the model's files in gpt2/. All pods
# must see the very same files: a copy of its own would look like a new version to each, and be loaded again.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpt2
spec:
  replicas: 2
  selector:
    matchLabels: {app: gpt2}
  template:
    metadata:
      labels: {app: gpt2}
    spec:
      runtimeClassName: nvidia
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 1000
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: serve-gpt2
          imagePullPolicy: IfNotPresent
          args: [--model, /models/gpt2, --device, "cuda:0", --workers, "1", --address, 0.0.0.0, --port, "8000"]
          # A pod that asks for nvidia.com/gpu has that GPU to itself. These pods share the node's first.
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: "0"}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /, port: http}
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: gpupool, mountPath: /run/gpupool, readOnly: true}
            - {name: models, mountPath: /models, readOnly: true}
      volumes:
        - name: gpupool
          persistentVolumeClaim: {claimName: gpupool-vision, readOnly: true}
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
---
apiVersion: v1
kind: Service
metadata:
  name: gpt2
spec:
  selector: {app: gpt2}
  ports:
    - {port: 8000, targetPort: http}
