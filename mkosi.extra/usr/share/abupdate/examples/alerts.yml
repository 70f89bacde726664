# Prometheus alert rules for a fleet. Choose the times to suit your CheckInterval= and RebootWindow=.
groups:
  - name: abupdate
    rules:
      - alert: AbupdateSilent
        expr: >-
          max by (instance) (max_over_time(abupdate_info[7d]))
          unless (max by (instance) (max_over_time(abupdate_last_check_success[1d])) == 1
          and time() - max by (instance) (max_over_time(abupdate_last_check_timestamp_seconds[1d])) < 86400)
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has not reported a successful check for a day"
      - alert: AbupdateFallenBack
        expr: max by (instance) (abupdate_fallen_back) == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has fallen back from a release"
      - alert: AbupdateUnhealthy
        expr: max by (instance) (abupdate_healthy) == 0
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has not passed its health checks"
      - alert: AbupdateBehind
        expr: max by (instance) (abupdate_update_available + abupdate_reboot_needed) > 0
        for: 3d
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} has had a newer release waiting for three days"
