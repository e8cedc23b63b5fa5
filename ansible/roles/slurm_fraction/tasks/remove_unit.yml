- name: Stop and disable {{ item }}
  ansible.builtin.systemd_service:
    name: "{{ item }}"
    state: stopped
    enabled: false

- name: Delete {{ item }}
  ansible.builtin.file:
    path: /etc/systemd/system/{{ item }}
    state: absent

- name: Have systemd forget {{ item }}
  ansible.builtin.systemd_service:
    daemon_reload: true
