# Prometheus alerting rules for the scrape job "adbandit". See docs/how-to/monitoring.md.
groups:
  - name: adbandit
    rules:
      - alert: AdbanditDown
        expr: up{job="adbandit"} == 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} does not respond, or rejects the scraper's key"}

      - alert: AdbanditCannotReachRedis
        expr: adbandit_redis_up == 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} cannot reach Redis, so it serves no ads"}

      - alert: AdbanditRedisUnhealthy
        expr: adbandit_redis_healthy == 0 and adbandit_redis_up == 1
        for: 1m
        labels: {severity: page}
        annotations: {summary: "Redis rejects writes or may evict keys; see the log of {{ $labels.instance }}"}

      - alert: AdbanditFailingRequests
        expr: |
          sum(rate(adbandit_refusals_total{code=~"store_unavailable|overloaded|internal_error|policy_not_loaded|policy_failed"}[5m]))
            > 0.01 * sum(rate(adbandit_request_seconds_count[5m]))
        for: 5m
        labels: {severity: page}
        annotations: {summary: "More than 1% of requests fail"}

      - alert: AdbanditSlow
        expr: |
          histogram_quantile(0.99, sum by (le) (rate(adbandit_request_seconds_bucket{path="/choose"}[5m]))) > 0.1
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "The p99 latency of /choose exceeds 100 ms"}

      - alert: AdbanditRedisErrors
        expr: rate(adbandit_redis_errors_total[5m]) > 0.1
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.instance }} has failing or rejected Redis commands"}

      # Every machine reports the whole store's impressions and clicks: aggregate with max, not sum.
      - alert: AdbanditClicksStopped
        expr: |
          max by (placement) (increase(adbandit_impressions_total[1h])) > 10000
            and max by (placement) (increase(adbandit_clicks_total[1h])) == 0
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.placement }} serves ads, but records no clicks"}

      - alert: AdbanditTrafficStopped
        expr: |
          max by (placement) (increase(adbandit_impressions_total[1h])) == 0
            and max by (placement) (increase(adbandit_impressions_total[1h] offset 1d)) > 1000
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.placement }} has no impressions, unlike 24 hours ago"}
