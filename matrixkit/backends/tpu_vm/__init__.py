"""Cloud TPU VMs: provisioning, and then `ssh` on every worker."""
