# Prometheus alert rules for the gauges of 'abupdate fleet --prometheus'. They expect it to run every hour.
groups:
  - name: abupdate-fleet
    rules:
      - alert: AbupdateFleetNotRead
        expr: >-
          time() - abupdate_fleet_read_timestamp_seconds > 3 * 3600
          or absent_over_time(abupdate_fleet_read_timestamp_seconds[3h])
        labels:
          severity: warning
        annotations:
          summary: "The fleet's reports have not been read for three hours"
      - alert: AbupdateFleetReleaseFails
        # Devices go on naming a release that they have rejected, so one that is withdrawn is left out.
        expr: >-
          abupdate_fleet_release{stage="failed"} > 0
          and ignoring (stage) abupdate_fleet_release{stage="failed"}
          > ignoring (stage) 0.05 * sum without (stage) (abupdate_fleet_release{stage=~"running|failed"})
          unless ignoring (stage) abupdate_fleet_release_offered_ratio == 0
        labels:
          severity: critical
        annotations:
          summary: "Release {{ $labels.version }} has failed on {{ $value }} devices, over 5% of those that tried it"
      - alert: AbupdateFleetDevicesDown
        expr: abupdate_fleet_attention{state=~"silent-in-trial|unhealthy"} > 0
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} devices are in the state {{ $labels.state }}"
      - alert: AbupdateFleetReportsInDoubt
        expr: abupdate_fleet_attention{state=~"forged|two-cards|replayed|junk"} > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} reports are in the state {{ $labels.state }}, so someone may have the reports' login"
      - alert: AbupdateFleetNeedsAttention
        expr: abupdate_fleet_attention{state=~"silent|stuck|stale-index|backup-overdue|low-space|disk-errors|new-card|old-card|same-id"} > 0
        for: 2h
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} devices are in the state {{ $labels.state }}"
