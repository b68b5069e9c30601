{{- $readsHost := include "cgpulse.readsHost" . -}}
{{- $resources := .Values.resources | default dict -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "cgpulse.metadata" . | nindent 2 }}
    {{- with include "cgpulse.neededLabels" . }}{{ nindent 4 . }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "cgpulse.selector" . | nindent 6 }}
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
      # Two agents on one node would share the state folder.
      maxSurge: 0
  template:
    metadata:
      labels:
        {{- merge (include "cgpulse.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict "checksum/config" (include "cgpulse.config" . | sha256sum)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "cgpulse.name" . }}
      automountServiceAccountToken: {{ include "cgpulse.usesApi" . | default false }}
      enableServiceLinks: false
      {{- if $readsHost }}
      # Network counters, descriptors, filesystems and the runtime's socket are all reached through the host's /proc.
      hostPID: true
      {{- end }}
      terminationGracePeriodSeconds: 10
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector:
        {{- merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector | toYaml | nindent 8 }}
      {{- with .Values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with include "cgpulse.pullSecrets" . }}{{ nindent 6 . }}{{ end }}
      containers:
        - name: agent
          image: {{ include "cgpulse.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run, --config, /etc/cgpulse/config/config.yaml]
          env:
            - name: CGPULSE_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- if dig "limits" "memory" "" $resources }}
            - name: MEBIBYTES
              valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}
            - name: CGPULSE_MEMORY_LIMIT
              value: $(MEBIBYTES)Mi
            {{- end }}
            {{- if or .Values.settings.cadvisor_url (not $readsHost) }}
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - name: CGPULSE_CADVISOR_URL
              value: {{ .Values.settings.cadvisor_url | default "https://$(HOST_IP):10250/metrics/cadvisor" | quote }}
            {{- end }}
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
            {{- $cpu := include "cgpulse.lends" . | empty | ternary "25m" "100m" }}
            {{- mergeOverwrite (dict "requests" (dict "cpu" $cpu)) $resources | toYaml | nindent 12 }}
          securityContext:
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            {{- if $readsHost }}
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
            {{- else }}
            runAsNonRoot: true
            capabilities:
              drop: [ALL]
            {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/cgpulse/config, readOnly: true}
            - {name: state, mountPath: /var/lib/cgpulse}
            {{- if include "cgpulse.writesCgroups" . }}
            - {name: cgroup, mountPath: /host/cgroup}
            {{- else if $readsHost }}
            - {name: cgroup, mountPath: /host/cgroup, readOnly: true, recursiveReadOnly: IfPossible}
            {{- end }}
            {{- with include "cgpulse.accessMounts" . | trim }}{{ nindent 12 . }}{{ end }}
      volumes:
        - name: config
          configMap: {name: {{ include "cgpulse.name" . }}}
        - name: state
        {{- if $readsHost }}
          hostPath: {path: {{ .Values.host.stateDir | quote }}, type: DirectoryOrCreate}
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        {{- else }}
          emptyDir: {}
        {{- end }}
        {{- with include "cgpulse.accessVolumes" . | trim }}{{ nindent 8 . }}{{ end }}
