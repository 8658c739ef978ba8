# A pod whose own CUDA programs are under the limit of the tenant vision. Its image needs glibc, and nothing of gpupool's.
apiVersion: v1
kind: Pod
metadata:
  name: train
spec:
  restartPolicy: Never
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
  initContainers:
    # This is the chart's image. It copies gpupoolctl, and the library that counts a program's GPU memory.
    - name: gpupool-tools
      image: my-registry/gpupool:0.2.0
      command: [gpupoolctl, cdi, --copy-tools, /opt/gpupool-tools]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: gpupool-tools, mountPath: /opt/gpupool-tools}
  containers:
    - name: train
      image: my-registry/train
      # A pod that asks for nvidia.com/gpu has that GPU to itself. This one shares the node's first.
      env:
        - {name: NVIDIA_VISIBLE_DEVICES, value: "0"}
        - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: gpupool, mountPath: /run/gpupool, readOnly: true}
        - {name: gpupool-tools, mountPath: /opt/gpupool-tools, readOnly: true}
        # This makes every program in the container load that library.
        - {name: gpupool-tools, mountPath: /etc/ld.so.preload, subPath: ld.so.preload, readOnly: true}
  volumes:
    - name: gpupool
      persistentVolumeClaim: {claimName: gpupool-vision, readOnly: true}
    - name: gpupool-tools
      emptyDir: {}
