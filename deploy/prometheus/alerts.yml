groups:
  - name: autotune
    rules:
      - alert: AutotuneQueueHasNoWorker
        expr: autotune_submissions{state="waiting"} > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Submissions for {{ $labels.device }} have no worker. `autotune status` names the target."

      - alert: AutotuneSearchStalled
        # By the exporter's count, so that it also covers workers that serve no metrics.
        expr: autotune_submissions{state="running"} > 0 and on (device) changes(autotune_open_spent_seconds[10m]) == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Submissions for {{ $labels.device }} have live workers, but nothing has been measured for 10 minutes."

      - alert: AutotuneDeviceSick
        expr: autotune_workers{state="sick"} > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A {{ $labels.model }} fails a known kernel and has left the queue. The dashboard names its host."

      - alert: AutotuneHitRateFalling
        # A fifth below the last day's rate, over enough lookups to tell.
        expr: |
          sum by (device) (increase(autotune_lookups_total{result="hit"}[1h]))
            / (sum by (device) (increase(autotune_lookups_total[1h])) > 50)
          < 0.8 * sum by (device) (increase(autotune_lookups_total{result="hit"}[1d] offset 1h))
            / sum by (device) (increase(autotune_lookups_total[1d] offset 1h))
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Fewer kernels hit on {{ $labels.device }}. `autotune run` says why: often a new compiler or tinygrad."

      - alert: AutotuneRedisUnreachable
        expr: autotune_redis_up == 0 or up{job="autotune-exporter"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The exporter is down or cannot read Redis, so no other alert can fire."
