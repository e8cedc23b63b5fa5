- name: Bring the cluster to its state, and stop at any host's first failure
  any_errors_fatal: true
  block:
    - name: Check the variables
      ansible.builtin.assert:
        quiet: true
        that:
          - slurm_fraction_state in ['present', 'absent']
          - slurm_fraction_controllers | length > 0
          - slurm_fraction_controllers is subset(ansible_play_hosts)
          - slurm_fraction_state == 'absent' or slurm_fraction_package is search('[.](deb|rpm)$')
          - slurm_fraction_state == 'absent' or slurm_fraction_gpu_nodes | length > 0
        fail_msg: >-
          Every controller must be in the play, and slurm_fraction_state must be present or absent.
          An installation also needs GPU nodes, and a deb or an rpm in slurm_fraction_package.

    - name: Install or remove
      ansible.builtin.include_tasks: "{{ slurm_fraction_state }}.yml"
