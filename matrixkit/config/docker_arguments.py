"""The arguments of docker-py's `containers.create`, which planning does not import."""

_NAMES = """
auto_remove blkio_weight blkio_weight_device cap_add cap_drop cgroup_parent cgroupns command
cpu_count cpu_percent cpu_period cpu_quota cpu_rt_period cpu_rt_runtime cpu_shares cpuset_cpus
cpuset_mems detach device_cgroup_rules device_read_bps device_read_iops device_requests
device_write_bps device_write_iops devices dns dns_opt dns_search domainname entrypoint environment
extra_hosts group_add healthcheck hostname image init init_path ipc_mode isolation kernel_memory
labels links log_config lxc_conf mac_address mem_limit mem_reservation mem_swappiness memswap_limit
mounts name nano_cpus network network_disabled network_mode networking_config oom_kill_disable
oom_score_adj pid_mode pids_limit platform ports privileged publish_all_ports read_only
restart_policy runtime security_opt shm_size stdin_open stop_signal storage_opt sysctls tmpfs tty
ulimits use_config_proxy user userns_mode uts_mode version volume_driver volumes volumes_from
working_dir
"""
NAMES = frozenset(_NAMES.split())
