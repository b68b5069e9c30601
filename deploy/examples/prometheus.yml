# For a Prometheus without the Operator, running in the cluster. Its service account needs `get` on nodes/metrics,
# and `list` and `watch` on pods in the agents' namespace. Every node gets to see the token of a scrape, so give its pod
# one that only cgpulse takes, mounted at /var/run/secrets/cgpulse:
#
#   volumes:
#     - name: cgpulse-token
#       projected: {sources: [{serviceAccountToken: {audience: cgpulse, path: token}}]}
scrape_configs:
  - job_name: cgpulse
    scrape_interval: 30s
    honor_labels: true
    scheme: https
    authorization:
      credentials_file: /var/run/secrets/cgpulse/token
    tls_config:
      # With the chart's tls.secret, give ca_file and server_name instead.
      insecure_skip_verify: true
    kubernetes_sd_configs:
      - role: pod
        # Only here: anyone can give a pod elsewhere these labels, and would be sent the token.
        namespaces:
          names: [cgpulse]
        selectors:
          - role: pod
            label: app.kubernetes.io/name=cgpulse,app.kubernetes.io/component=agent
    relabel_configs:
      - {action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: https}
      - {target_label: node, source_labels: [__meta_kubernetes_pod_node_name]}
      - {target_label: instance, source_labels: [__meta_kubernetes_pod_node_name]}
    metric_relabel_configs:
      # Remove this rule once the kubelet's /metrics/cadvisor is no longer scraped.
      - {action: keep, source_labels: [__name__], regex: cgpulse_.+}
