# CUDA and Python: set-up installs example_checks/requirements-cuda.txt.
FROM nvidia/cuda:12.8.1-runtime-ubuntu24.04@sha256:ebef3c171eeef0298e4eb2e4be843105edf3b8b0ac45e0b43acee358e8046867

# Ubuntu's Python is externally managed, so pip needs a virtual environment.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv

ENV PATH=/opt/venv/bin:$PATH LANG=C.UTF-8 PIP_DISABLE_PIP_VERSION_CHECK=1
# The driver's folders only: the base's CUDA libraries must not shadow those in JAX's wheels.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
# Without this, a JAX that finds no GPU only warns, and the tests pass on the CPU.
ENV JAX_PLATFORMS=cuda
# The base's entrypoint would print a banner into every log.
ENTRYPOINT []
CMD ["bash"]
