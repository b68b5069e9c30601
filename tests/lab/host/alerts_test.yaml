# For `promtool test rules`. Each alert has a case that fires and a near miss that does not.
rule_files: [../../../deploy/helm/cgpulse/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'cgpulse_oom_kills_total{instance="n1",namespace="shop",pod="web",container="app"}', values: "0 1 1 1"}
      - {series: 'cgpulse_oom_kills_total{instance="n1",id="/cron.service"}', values: "0 0 1+0x30"}
      - {series: 'cgpulse_oom_kills_total{instance="n1",namespace="shop",pod="agent-restarted"}', values: "2 2 0+0x30"}
    alert_rule_test:
      - alertname: CgpulseOomKill
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, namespace: shop, pod: web, container: app}
            exp_annotations:
              summary: A process was killed for lack of memory.
              description: shop/web had an OOM kill. See the minute before it with `cgpulse explain -n shop web -e oom_kill`.
          - exp_labels: {severity: warning, instance: n1, id: /cron.service}
            exp_annotations:
              summary: A process was killed for lack of memory.
              description: The cgroup /cron.service had an OOM kill. See `cgpulse events --node n1`.
      - {alertname: CgpulseOomKill, eval_time: 15m, exp_alerts: []}

  - interval: 1m
    input_series:
      - series: 'cgpulse_memory_limit_peak_ratio{namespace="shop",pod="web",container="app"}'
        values: "0.98 0.5x2 0.98 0.5x2 0.98 0.5x2 0.98 0.5x2 0.98 0.5x2"
      - {series: 'cgpulse_memory_limit_peak_ratio{namespace="shop",pod="once",container="app"}', values: "0.98 0.9x20"}
      - {series: 'cgpulse_cpu_longest_throttling_seconds{namespace="shop",pod="web",container="app"}', values: "1.5x20"}
      - {series: 'cgpulse_cpu_longest_throttling_seconds{namespace="shop",pod="brief",container="app"}', values: "0.9x20"}
    alert_rule_test:
      - {alertname: CgpulseMemoryNearLimit, eval_time: 3m, exp_alerts: []}
      - alertname: CgpulseMemoryNearLimit
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: info, namespace: shop, pod: web, container: app}
            exp_annotations:
              summary: A container keeps coming close to its memory limit.
              description: The working set of shop/web/app reaches 98% of its limit.
      - alertname: CgpulseThrottledInBursts
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: info, namespace: shop, pod: web, container: app}
            exp_annotations:
              summary: A container keeps being held at its CPU limit for a second or more.
              description: >-
                shop/web/app is throttled for 1.5s on end. `cgpulse explain -n shop web` estimates the limit that
                would cover it.

  - interval: 1m
    input_series:
      - {series: 'up{job="cgpulse",instance="n1"}', values: "0x40"}
      - {series: 'up{job="cgpulse",instance="upgraded"}', values: "1x32 0x7"}
      - {series: 'cgpulse_problems{instance="n2"}', values: "1x40"}
      - {series: 'cgpulse_problems{instance="n3"}', values: "0x40"}
      - {series: 'cgpulse_late_sweeps_total{instance="n2",lane="fast"}', values: "0+100x40"}
      - {series: 'cgpulse_sweep_duration_seconds_count{instance="n2",lane="fast"}', values: "0+500x40"}
      - {series: 'cgpulse_late_sweeps_total{instance="n3",lane="fast"}', values: "0+20x40"}
      - {series: 'cgpulse_sweep_duration_seconds_count{instance="n3",lane="fast"}', values: "0+580x40"}
    alert_rule_test:
      - alertname: CgpulseAgentDown
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: cgpulse, instance: n1}
            exp_annotations:
              summary: An agent cannot be scraped.
              description: The agent on n1 does not answer, so OOM kills there go unreported.
      - alertname: CgpulseAgentDegraded
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: info, instance: n2}
            exp_annotations:
              summary: An agent reports a problem.
              description: "`cgpulse status --node n2` names it and its cure."
      - alertname: CgpulseSweepsMissed
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n2, lane: fast}
            exp_annotations:
              summary: An agent is missing many of its samples.
              description: >-
                The agent on n2 is short of CPU, so its peaks are too low. Remove its CPU limit, or raise its request
                or its interval.

  - interval: 1m
    input_series:
      - {series: 'up{job="cgpulse-controller",service="led",pod="a"}', values: "1x20"}
      - {series: 'up{job="cgpulse-controller",service="led",pod="b"}', values: "0x20"}
      - {series: 'up{job="cgpulse-controller",service="lost",pod="c"}', values: "1x20"}
      - {series: 'cgpulse_controller_leader{service="led",pod="a"}', values: "1x20"}
      - {series: 'cgpulse_controller_leader{service="lost",pod="c"}', values: "0x20"}
      - {series: 'cgpulse_controller_problems{pod="a"}', values: "1x5 0x15"}
      - {series: 'cgpulse_controller_problems{pod="c"}', values: "1x20"}
    alert_rule_test:
      - alertname: CgpulseControllerLeaderless
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, job: cgpulse-controller, service: lost, pod: c}
            exp_annotations:
              summary: No replica of the controller leads.
              description: Nothing is resized, and no ratio follows its settings. See the log of c.
      - alertname: CgpulseControllerDegraded
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, pod: c}
            exp_annotations:
              summary: The controller reports a problem.
              description: The log of c names it and its cure.
