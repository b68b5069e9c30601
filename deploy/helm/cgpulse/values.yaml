image:
  # Where you pushed the image built from deploy/Containerfile.
  repository: localhost/cgpulse
  # The chart's appVersion if empty. A digest ("sha256:...") wins over the tag.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The agent's configuration file, such as {interval: 250ms, pod_labels: [app]}.
# The chart itself sets addresses, paths and credentials.
settings: {}

# Lends idle capacity to batch pods. Any key of the agent's section of this name may be added, such as reserve: 20%.
colocation:
  # disabled, dry-run or active. Only active gets rights to write.
  mode: disabled
  # default (mixer.io/ext-*) or crane (gocrane.io/*). Use one for the whole cluster.
  profile: default
  # cgroupfs needs the cgroups mounted writable. cri sets limits through the container runtime.
  writer: cgroupfs

# The next three each have a mode: disabled, dry-run or active. Any of them brings the controller.
# Any key of the controller's section of the same name may be added.

# Keeps a labelled group of pods within a slice of each node.
sharing:
  mode: disabled
  # The group: the pods of this namespace that have all these labels. Both are needed.
  namespace: ""
  labels: {}
  # resource.limit: 0.1

# Recommends requests for EffectiveVerticalPodAutoscalers, and applies them in place.
rightsizing:
  mode: disabled

# The EffectiveVerticalPodAutoscaler CRD comes with rightsizing, and outlives the release. Turn it off to keep crane's.
autoscalerCrd:
  enabled: true

# Amplifies nodes' allocatable, and normalizes their CPUs.
amplification:
  mode: disabled
  # Your ConfigMap with the ratios, in the release's namespace unless you write NAMESPACE/NAME.
  config_map: cgpulse-amplification

controller:
  replicas: 2
  # Any of lease_duration, certificate_lifetime, write_rate and log_level.
  settings: {}
  # For an API server that cannot reach pods' addresses. The controller then takes the ports 9812 and 9813 of its nodes.
  hostNetwork: false
  resources:
    requests:
      cpu: 100m
      memory: 192Mi
    # No CPU limit: throttling would delay the webhooks.
    limits:
      memory: 1Gi
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: system-cluster-critical

# The TimeSeriesPrediction CRD. Turn it on in one release at most, and not beside crane's. It outlives the release.
predictionCrd:
  enabled: false

# Helm hooks that run `cgpulse cleanup` before an upgrade, rollback or uninstall takes an active switch away.
# Only a switch that is active gives them rights.
cleanup:
  hooks: true
  # How long they wait for borrowers to end. Keep it under helm's --timeout.
  wait: 1m
  tolerations:
    - operator: Exists
      effect: NoSchedule

access:
  # A Secret whose key `token` admits callers to everything. Empty: callers use their Kubernetes tokens.
  tokenSecret: ""
  # Service accounts to be given `get` on nodes/metrics, which shows the whole node: [{namespace: ..., name: ...}].
  readers: []

tls:
  # A kubernetes.io/tls Secret; renewals need no restart. Empty: each agent makes a certificate at start.
  secret: ""

host:
  # Where history is kept. It outlives the release.
  stateDir: /var/lib/cgpulse
  # The container runtime's socket. Empty: found by itself.
  criSocket: ""

serviceMonitor:
  enabled: false
  # Also keep container_* and machine_*, labelled as the kubelet's. Stop scraping the kubelet's cAdvisor first.
  replaceCadvisor: false
  interval: 30s
  # What your Prometheus selects monitors by, such as {release: kube-prometheus-stack}.
  labels: {}
  # A name in tls.secret's certificate, checked against that Secret's ca.crt. Empty: the certificate is not checked.
  serverName: ""
  # Applied after the chart's own.
  relabelings: []
  metricRelabelings: []

# A ConfigMap for Grafana's dashboard sidecar, which finds it by these labels.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# A PrometheusRule with the alerts. The labels are what your Prometheus selects rules by.
prometheusRule:
  enabled: false
  labels: {}

resources:
  requests:
    # Unless you set cpu, it is 25m, and 100m while colocation is active: the agent must get to run during a surge.
    memory: 160Mi
  # No CPU limit: a throttled sampler is late just when the node is busy.
  limits:
    memory: 512Mi

# To install once for each node pool, give each release its own nodeSelector.
nodeSelector: {}
affinity: {}
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
# A number of nodes, or a share of them.
maxUnavailable: 10%
podLabels: {}
podAnnotations: {}
