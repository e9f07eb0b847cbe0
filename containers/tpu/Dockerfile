# A TPU needs no system libraries. Its runtime, libtpu, is a wheel that must match JAX's version,
# so set-up installs both, from example_checks/requirements-tpu.txt.
FROM python:3.12-slim@sha256:aa943ce411423c7582288f18707ff66eddcbaeb510502d747a72aeb34f30d159

ENV LANG=C.UTF-8 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
# Without this, a JAX that finds no TPU only warns, and the tests pass on the CPU.
ENV JAX_PLATFORMS=tpu
CMD ["bash"]
