# Rendered from deploy/helm/cgpulse by `make manifests`.
---
# Source: cgpulse/templates/resourcequota.yaml
# Some clusters admit this priority class outside kube-system only where a quota covers it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: cgpulse
  namespace: "cgpulse"
  labels:
    app.kubernetes.io/name: cgpulse
    app.kubernetes.io/instance: "cgpulse"
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
spec:
  hard:
    pods: 100k
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: ["system-node-critical"]}

---
# Source: cgpulse/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cgpulse
  namespace: "cgpulse"
  labels:
    app.kubernetes.io/name: cgpulse
    app.kubernetes.io/instance: "cgpulse"
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
---
# Source: cgpulse/templates/viewer.yaml
# No pod runs as it. Commands show an agent a short token of it, in place of their user's own credential.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cgpulse-viewer
  namespace: "cgpulse"
  labels:
    app.kubernetes.io/name: cgpulse
    app.kubernetes.io/instance: "cgpulse"
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
automountServiceAccountToken: false

---
# Source: cgpulse/templates/configmap.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: cgpulse
  namespace: "cgpulse"
  labels:
    app.kubernetes.io/name: cgpulse
    app.kubernetes.io/instance: "cgpulse"
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
data:
  config.yaml: |
    cgroup_root: /host/cgroup
    grpc: 0.0.0.0:9811
    http: 0.0.0.0:9810
    kubernetes_auth: true
    state_dir: /var/lib/cgpulse
    tls_self_signed: true

---
# Source: cgpulse/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cgpulse:cgpulse:agent
  labels:
    app.kubernetes.io/name: cgpulse
    app.kubernetes.io/instance: "cgpulse"
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
rules:
  # Reviews are questions: the API server stores nothing.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  # Each agent asks only for its own node and that node's pods.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
---
# Source: cgpulse/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cgpulse:cgpulse:reader
  labels:
    app.kubernetes.io/name: cgpulse
    app.kubernetes.io/instance: "cgpulse"
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [nodes/metrics]
    verbs: [get]
---
# Source: cgpulse/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cgpulse:cgpulse:agent
  labels:
    app.kubernetes.io/name: cgpulse
    app.kubernetes.io/instance: "cgpulse"
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "cgpulse:cgpulse:agent"}
subjects:
  - {kind: ServiceAccount, name: cgpulse, namespace: "cgpulse"}
---
# Source: cgpulse/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cgpulse:cgpulse:reader
  labels:
    app.kubernetes.io/name: cgpulse
    app.kubernetes.io/instance: "cgpulse"
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "cgpulse:cgpulse:reader"}
subjects:
  - {kind: ServiceAccount, name: cgpulse-viewer, namespace: "cgpulse"}

---
# Source: cgpulse/templates/viewer.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: cgpulse-viewer
  namespace: "cgpulse"
  labels:
    app.kubernetes.io/name: cgpulse
    app.kubernetes.io/instance: "cgpulse"
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [cgpulse-viewer]
    verbs: [create]
---
# Source: cgpulse/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: cgpulse
  namespace: "cgpulse"
  labels:
    app.kubernetes.io/name: cgpulse
    app.kubernetes.io/instance: "cgpulse"
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
spec:
  # For finding the agents. Each knows only its own node, so there is nothing to balance.
  clusterIP: None
  selector:
    app.kubernetes.io/name: cgpulse
    app.kubernetes.io/instance: "cgpulse"
    app.kubernetes.io/component: agent
  ports:
    - {name: https, port: 9810, targetPort: https}
    - {name: grpc, port: 9811, targetPort: grpc}

---
# Source: cgpulse/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cgpulse
  namespace: "cgpulse"
  labels:
    app.kubernetes.io/name: cgpulse
    app.kubernetes.io/instance: "cgpulse"
    app.kubernetes.io/component: agent
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: cgpulse
      app.kubernetes.io/instance: "cgpulse"
      app.kubernetes.io/component: agent
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 10%
      # Two agents on one node would share the state folder.
      maxSurge: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/component: agent
        app.kubernetes.io/instance: cgpulse
        app.kubernetes.io/name: cgpulse
        app.kubernetes.io/version: 0.1.0
      annotations:
        checksum/config: f7d9ee224aa4d879cb6f367141dcc8a900e84012474475ae2f500e25ecfde423
    spec:
      serviceAccountName: cgpulse
      automountServiceAccountToken: true
      enableServiceLinks: false
      # Network counters, descriptors, filesystems and the runtime's socket are all reached through the host's /proc.
      hostPID: true
      terminationGracePeriodSeconds: 10
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: "localhost/cgpulse:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [run, --config, /etc/cgpulse/config/config.yaml]
          env:
            - name: CGPULSE_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: MEBIBYTES
              valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}
            - name: CGPULSE_MEMORY_LIMIT
              value: $(MEBIBYTES)Mi
          ports:
            - {name: https, containerPort: 9810}
            - {name: grpc, containerPort: 9811}
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 10
            timeoutSeconds: 5
          # Patient: a restart loses the rings, and an overloaded node is when they matter.
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 25m
              memory: 160Mi
          securityContext:
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            # Root owns the runtime's socket, and Kubernetes gives capabilities to no other user.
            runAsUser: 0
            runAsGroup: 0
            capabilities:
              drop: [ALL]
              add:
                - SYS_PTRACE # Follows /proc/1/root and the links in /proc/PID/fd.
                - DAC_READ_SEARCH # Lists /proc/PID/fd of other users.
            # The default profiles forbid looking into processes outside the container.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: config, mountPath: /etc/cgpulse/config, readOnly: true}
            - {name: state, mountPath: /var/lib/cgpulse}
            - {name: cgroup, mountPath: /host/cgroup, readOnly: true, recursiveReadOnly: IfPossible}
      volumes:
        - name: config
          configMap: {name: cgpulse}
        - name: state
          hostPath: {path: "/var/lib/cgpulse", type: DirectoryOrCreate}
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup, type: Directory}
