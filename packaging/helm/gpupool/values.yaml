# docs/kubernetes.md is the guide to this chart.

# Build it from packaging/Containerfile. The tag is by default the chart's appVersion.
image:
  repository: ""
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The next four become gpupool.conf, and take its keys. See gpupool.conf(5). Changing them restarts nothing.
# Write a size like 500Mi, 24Gi or 25%. Unlike elsewhere in Kubernetes, 24G is the same as 24Gi.

# [daemon], such as idle_timeout: 2min
daemon: {}

# [device NAME], where NAME is host, gpus, cuda:N or a UUID.
devices:
  host:
    # Keep resources.daemon above this.
    max_size: 4GiB

# The quota of a tenant that has none of its own. It takes the keys of a tenant, except namespaces.
tenantDefaults: {}

# A name has up to 32 of a-z, 0-9 and -, since it also names a volume claim.
# tenants:
#   vision:
#     namespaces: [vision]    # each must exist, and gets the volume claim gpupool-vision
#     max_size: 24GiB         # on each device; also max_sessions, max_descriptors and max_objects
#     devices:
#       host: {max_size: 1GiB}
tenants: {}

# Where the sockets are on each node. The chart gives this folder to the user below, so its name must start with gpupool.
hostPath: /run/gpupool

# The daemon and the store run as this uid and gid, and the exporter as the next uid. Nothing else on a node should.
uid: 64310

# A runtime that gives a container the GPUs which NVIDIA_VISIBLE_DEVICES names. "" is the node's default.
runtimeClassName: nvidia
# NVIDIA's GPU Operator sets this label. Helm adds your own labels to it, so set it to null if your nodes lack it.
nodeSelector:
  nvidia.com/gpu.present: "true"
affinity: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
priorityClassName: system-node-critical

# Of the daemon's pods. The store's are replaced only when you delete them.
maxUnavailable: 1

# Host memory that a daemon has allocated stays charged to its old container after a restart. A limit on the new one
# would not count it, so cap the pool with devices.host.max_size.
resources:
  daemon:
    requests: {cpu: 100m, memory: 5Gi}
  store:
    requests: {cpu: 10m, memory: 16Mi}
  exporter:
    requests: {cpu: 10m, memory: 32Mi}

metrics:
  enabled: true
  port: 9835
  # The prometheus.io/ annotations, for a Prometheus that finds pods by them.
  annotations: true
  # For the Prometheus Operator.
  podMonitor:
    enabled: false
    labels: {}
    interval: 30s
