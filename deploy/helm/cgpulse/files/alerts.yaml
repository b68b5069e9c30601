# A Prometheus rule file. The chart's prometheusRule.enabled wraps it for the Operator.
groups:
  - name: cgpulse-workloads
    rules:
      - alert: CgpulseOomKill
        expr: sum by (instance, namespace, pod, container, id) (increase(cgpulse_oom_kills_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A process was killed for lack of memory.
          description: >-
            {{ with $labels.pod }}{{ $labels.namespace }}/{{ . }} had an OOM kill. See the minute before it with
            `cgpulse explain -n {{ $labels.namespace }} {{ . }} -e oom_kill`.{{ else }}The cgroup {{ $labels.id }} had
            an OOM kill. See `cgpulse events --node {{ $labels.instance }}`.{{ end }}
      - alert: CgpulseMemoryNearLimit
        # The inner window lets a spike every few minutes keep the alert going.
        expr: max_over_time(cgpulse_memory_limit_peak_ratio{pod!=""}[5m]) > 0.95
        for: 15m
        labels: {severity: info}
        annotations:
          summary: A container keeps coming close to its memory limit.
          description: >-
            The working set of {{ $labels.namespace }}/{{ $labels.pod }}/{{ $labels.container }} reaches
            {{ $value | humanizePercentage }} of its limit.
      - alert: CgpulseThrottledInBursts
        expr: max_over_time(cgpulse_cpu_longest_throttling_seconds{pod!=""}[5m]) >= 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: A container keeps being held at its CPU limit for a second or more.
          description: >-
            {{ $labels.namespace }}/{{ $labels.pod }}/{{ $labels.container }} is throttled for
            {{ $value | humanizeDuration }} on end. `cgpulse explain -n {{ $labels.namespace }} {{ $labels.pod }}`
            estimates the limit that would cover it.
  - name: cgpulse-agents
    rules:
      - alert: CgpulseAgentDown
        expr: up{job="cgpulse"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: An agent cannot be scraped.
          description: The agent on {{ $labels.instance }} does not answer, so OOM kills there go unreported.
      - alert: CgpulseAgentDegraded
        expr: cgpulse_problems > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: An agent reports a problem.
          description: "`cgpulse status --node {{ $labels.instance }}` names it and its cure."
      - alert: CgpulseSweepsMissed
        expr: >-
          rate(cgpulse_late_sweeps_total{lane="fast"}[10m])
          > 0.1 * rate(cgpulse_sweep_duration_seconds_count{lane="fast"}[10m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: An agent is missing many of its samples.
          description: >-
            The agent on {{ $labels.instance }} is short of CPU, so its peaks are too low. Remove its CPU limit, or
            raise its request or its interval.
  - name: cgpulse-controller
    rules:
      - alert: CgpulseControllerLeaderless
        # A replica that is starting, or cannot be scraped, counts as not leading.
        expr: up{job="cgpulse-controller"} unless on (namespace, service) cgpulse_controller_leader == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No replica of the controller leads.
          description: Nothing is resized, and no ratio follows its settings. See the log of {{ $labels.pod }}.
      - alert: CgpulseControllerDegraded
        expr: cgpulse_controller_problems > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The controller reports a problem.
          description: The log of {{ $labels.pod }} names it and its cure.
