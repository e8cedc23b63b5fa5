# In this order, because a slurmctld that hears from a slurmd with the old files drains its node.
# No failure here ends the play before slurmctld is back.
- name: Stop slurmctld
  ansible.builtin.systemd_service:
    name: slurmctld
    state: stopped
  when: inventory_hostname in slurm_fraction_controllers
  register: slurm_fraction_stopped
  ignore_errors: true
  ignore_unreachable: true

- name: Restart slurmd
  ansible.builtin.systemd_service:
    name: slurmd
    state: restarted
  when: inventory_hostname in slurm_fraction_nodes and slurm_fraction_stale
  register: slurm_fraction_restarted
  ignore_errors: true
  ignore_unreachable: true

- name: Start slurmctld
  ansible.builtin.systemd_service:
    name: slurmctld
    state: started
  when: inventory_hostname in slurm_fraction_controllers

- name: Fail where a daemon did not restart
  ansible.builtin.fail:
    msg: "{{ item.msg | default('') }} Mend that, and run the play again."
  loop: ["{{ slurm_fraction_stopped }}", "{{ slurm_fraction_restarted }}"]
  loop_control:
    label: Slurm
  when: item is failed or item is unreachable
