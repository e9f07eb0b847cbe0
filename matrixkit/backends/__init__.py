"""Where a job runs, and which devices are there.

A new back end can start from these:

- `local.LocalBackend`, if cells run on this computer. It has `doctor`'s checks for that.
- `protocol.StaticBackend`, if each value of the setting names one lasting machine.
  `tpu_vm.machine` shows machines that come and go.
- `local.LocalMachine`, if the leases are on this computer. Override `executor` to run jobs in
  another way, and `resolve` and `attach` for other devices, as `slurm.machine` does.
- `ledger_machine.LedgerMachine`, if the leases are on the other machine, as in `ssh.machine`.
- `executors.host.executor.HostExecutor`, to start a job without a container in another way.
  Override `open`, where `job.script.program` is the command. Set-up steps come there too, and a job
  that only copies files has no script. Give it a state folder of its own.
- `remote.server` and `remote.client`, which make a `Sandbox` out of a byte stream.
- `executors.host.snapshot_folder.SnapshotFolder`, if snapshots are folders.
- `agent.watchdog.Watchdog`, if something must be undone even after `kill -9`.

Its `check` must tell `doctor` of a ready machine and of missing hardware; `checks` has parts for
that. `max_jobs` is only a default, for cells without devices. For a hard limit, grant fewer
requests in `poll`. Raise MachineError for a fault of the machine, with a cause from `model.causes`,
and UnavailableError if a list of runtimes should move on.
"""
