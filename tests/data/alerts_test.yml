# For `promtool test rules`. Each alert has a case that must fire, and a near one that must not.
rule_files: [../../etc/monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="slurm-fraction",instance="dead"}', values: 0x70}
      - {series: 'up{job="slurm-fraction",instance="restarted"}', values: 1x58 0 0 1x10}
      - {series: 'up{job="other",instance="dead"}', values: 0x70}
      - {series: 'slurm_fraction_gpu_healthy{node="unfit",gpu="1"}', values: 0x70}
      - {series: 'slurm_fraction_gpu_healthy{node="brief",gpu="1"}', values: 1x55 0x14}
      - {series: 'slurm_fraction_refusals_total{node="often"}', values: 0+1x70}
      - {series: 'slurm_fraction_refusals_total{node="once"}', values: 9x55 10x14}
      - {series: 'slurm_fraction_mps_restarts_total{node="often"}', values: 0x20 2x20 0 2x30}
      - {series: 'slurm_fraction_mps_restarts_total{node="once"}', values: 9x40 10x30}
      - {series: 'slurm_fraction_spool_depth{node="stuck"}', values: 0 1+1x70}
      - {series: 'slurm_fraction_spool_depth{node="busy"}', values: 3x20 2x20 3x10 1x20}
      - {series: 'slurm_fraction_spool_depth{node="idle"}', values: 0x70}
      - {series: 'slurm_fraction_job_memory_used_bytes{node="n1",job_id="1"}', values: 120x70}
      - {series: 'slurm_fraction_job_memory_limit_bytes{node="n1",job_id="1"}', values: 100x70}
      - {series: 'slurm_fraction_job_memory_used_bytes{node="n1",job_id="2"}', values: 101x70}
      - {series: 'slurm_fraction_job_memory_limit_bytes{node="n1",job_id="2"}', values: 100x70}
    promql_expr_test:
      - expr: count by (alertname, instance, node, job_id) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="SlurmFractionAgentDown",instance="dead"}', value: 1}
          - {labels: '{alertname="SlurmFractionGpuUnfit",node="unfit"}', value: 1}
          - {labels: '{alertname="SlurmFractionJobsRefused",node="often"}', value: 1}
          - {labels: '{alertname="SlurmFractionMpsRestarting",node="often"}', value: 1}
          - {labels: '{alertname="SlurmFractionRecordsStuck",node="stuck"}', value: 1}
          - {labels: '{alertname="SlurmFractionJobOverLimit",node="n1",job_id="1"}', value: 1}
    alert_rule_test:
      - eval_time: 60m
        alertname: SlurmFractionGpuUnfit
        exp_alerts:
          - exp_labels: {severity: warning, node: unfit, gpu: "1"}
            exp_annotations:
              summary: GPU 1 of unfit takes no fractions
              description: "`slurm-fraction status` gives the cause."
  - interval: 1m
    input_series:
      - {series: 'up{job="other",instance="a"}', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="SlurmFractionNotScraped"}', value: 1}
