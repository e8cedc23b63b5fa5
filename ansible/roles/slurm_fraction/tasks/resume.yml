# That happens to a node that an earlier run left out, or on which it failed. Other drains are left alone.
- name: Wait until slurmctld accepts the nodes
  ansible.builtin.command: /usr/bin/slurm-fraction check --json
  environment:
    SLURM_CONF: "{{ slurm_fraction_conf_dir }}/slurm.conf"
  register: slurm_fraction_findings
  changed_when: false
  failed_when: false
  until: slurm_fraction_findings.stdout is not search('"(node-invalid|slurmctld-down)"')
  retries: 6
  delay: 5

- name: Resume them
  ansible.builtin.command: "{{ item }}"
  environment:
    SLURM_CONF: "{{ slurm_fraction_conf_dir }}/slurm.conf"
  loop: >-
    {{ (slurm_fraction_findings.stdout | default('{}', true) | from_json).findings | default([])
       | selectattr('code', '==', 'node-drained') | map(attribute='remedy') }}
  changed_when: true
