- name: Make the role's directories
  ansible.builtin.file:
    path: "{{ item }}"
    state: directory
    mode: "0755"
  loop: ["{{ slurm_fraction_cache }}", "{{ slurm_fraction_stamps }}"]

- name: Copy the package
  ansible.builtin.copy:
    src: "{{ slurm_fraction_package }}"
    dest: "{{ slurm_fraction_cache }}/slurm-fraction{{ slurm_fraction_package | splitext | last }}"
    mode: "0644"
  diff: false
  when: not ansible_check_mode

- name: Install the deb
  ansible.builtin.apt:
    deb: "{{ slurm_fraction_cache }}/slurm-fraction.deb"
  when: slurm_fraction_package.endswith('.deb') and not ansible_check_mode
  register: slurm_fraction_deb

# The module above leaves out what a deb recommends. A host that reaches no mirror can do without it.
- name: Install lua-posix, which srun needs for options per GPU
  ansible.builtin.apt:
    name: lua-posix
  when: slurm_fraction_deb is changed
  ignore_errors: true

- name: Install the rpm, which is not signed
  ansible.builtin.dnf:
    name: "{{ slurm_fraction_cache }}/slurm-fraction.rpm"
    disable_gpg_check: true
  when: slurm_fraction_package.endswith('.rpm') and not ansible_check_mode
  register: slurm_fraction_rpm

- name: Find the services that are already there
  ansible.builtin.find:
    paths: /etc/systemd/system
    patterns: "{{ slurm_fraction_units }}"
    file_type: any
  register: slurm_fraction_found

# An agent from before an upgrade may not understand what `configure` is about to install.
- name: Point a service that pip installed at the package
  ansible.builtin.replace:
    path: "{{ item }}"
    regexp: '^(ExecStart=(?:.* )?)\S+/python[0-9.]* -I '
    replace: '\1/usr/lib/slurm-fraction/bin/python -I '
  loop: "{{ slurm_fraction_found.files | map(attribute='path') }}"
  register: slurm_fraction_moved

- name: Restart the services on the new program
  ansible.builtin.systemd_service:
    name: "{{ item | basename }}"
    state: restarted
    daemon_reload: true
  loop: "{{ slurm_fraction_found.files | map(attribute='path') }}"
  when: slurm_fraction_deb is changed or slurm_fraction_rpm is changed or slurm_fraction_moved is changed

- name: Configure on the controller
  slurm_fraction_configure:
    conf_dir: "{{ slurm_fraction_conf_dir }}"
    settings: "{{ slurm_fraction_settings | to_nice_yaml(indent=2) }}"
    set_limits: "{{ slurm_fraction_set_limits }}"
  when: inventory_hostname == slurm_fraction_primary
  register: slurm_fraction_configured

- name: Show configure's notes
  ansible.builtin.debug:
    var: slurm_fraction_configured.notes
  when: slurm_fraction_configured is changed

- name: Put the change into effect
  when: not ansible_check_mode
  block:
    - name: Give every host the controller's files
      ansible.builtin.import_tasks: files.yml

    - name: Look for enroot
      ansible.builtin.stat:
        path: "{{ item }}/mounts.d"
      loop: "{{ slurm_fraction_enroot_places }}"
      register: slurm_fraction_enroot

    - name: Give enroot our mounts and our hook
      ansible.builtin.file:
        src: "{{ slurm_fraction_dir }}/{{ item.1.value }}"
        dest: "{{ item.0 }}/{{ item.1.key }}"
        state: link
      loop: >-
        {{ slurm_fraction_enroot.results | selectattr('stat.exists') | map(attribute='item')
           | product(slurm_fraction_enroot_links | dict2items) | list }}

    - name: Remove the services that this host no longer needs
      ansible.builtin.include_tasks: remove_unit.yml
      loop: "{{ slurm_fraction_found.files | map(attribute='path') | map('basename') | difference(slurm_fraction_wanted_units) }}"

    # Copies, since systemd would not find a link into a network mount at boot.
    - name: Install the units
      ansible.builtin.copy:
        content: "{{ slurm_fraction_site.ours[item].content | b64decode }}"
        dest: /etc/systemd/system/{{ item }}
        mode: "0644"
      loop: "{{ slurm_fraction_wanted_units }}"

    - name: Compare what the daemons were started with
      ansible.builtin.copy:
        content: "{{ slurm_fraction_site.digests[item] }}"
        dest: "{{ slurm_fraction_stamps }}/{{ item }}"
        mode: "0644"
      loop: [services, slurm]
      check_mode: true
      diff: false
      register: slurm_fraction_stamped

    - name: Start or restart our services
      ansible.builtin.systemd_service:
        name: "{{ item }}"
        enabled: true
        daemon_reload: "{{ slurm_fraction_stamped.results[0] is changed }}"
        state: "{{ 'restarted' if slurm_fraction_stamped.results[0] is changed else 'started' }}"
      loop: "{{ slurm_fraction_wanted_units }}"

    - name: Note which daemons of Slurm have old files
      ansible.builtin.set_fact:
        slurm_fraction_stale: >-
          {{ slurm_fraction_stamped.results[1] is changed
             and inventory_hostname in slurm_fraction_controllers + slurm_fraction_nodes }}

    - name: Restart Slurm
      ansible.builtin.include_tasks: restart.yml
      when: ansible_play_hosts | map('extract', hostvars, 'slurm_fraction_stale') is any

    - name: Record what the daemons were started with
      ansible.builtin.copy:
        content: "{{ slurm_fraction_site.digests[item] }}"
        dest: "{{ slurm_fraction_stamps }}/{{ item }}"
        mode: "0644"
      loop: [services, slurm]
      diff: false

    - name: Resume the nodes that slurmctld drained for having had the old files
      ansible.builtin.include_tasks: resume.yml
      when: inventory_hostname == slurm_fraction_primary

    # The nodes take a moment to register with a slurmctld that has just started.
    - name: Check the result
      ansible.builtin.command: /usr/bin/slurm-fraction check
      environment:
        SLURM_CONF: "{{ slurm_fraction_conf_dir }}/slurm.conf"
      when: inventory_hostname in [slurm_fraction_primary] + slurm_fraction_gpu_nodes
      register: slurm_fraction_checked
      changed_when: false
      until: slurm_fraction_checked.rc == 0
      retries: 6
      delay: 5
