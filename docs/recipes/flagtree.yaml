# For flagos-ai/FlagTree's workflow rpu3.6-build-and-test.yml. It follows no one commit exactly.
# The nearest that was compared is 0c0b3bb7. That one builds from the root, already locks the whole
# board, and has no step for drafts or for clearing caches.

accelerators:
  rpu: {ids: [0], files: /dev/rpu}

defaults:
  runtime: board
  runner: [self-hosted, rpu]                    # yours
  timeout: 30m
  only_if_changed:
    - "*"
    - "!/third_party/**"
    - /third_party/rpu/**
    - "!*.md"

runtimes:
  board:
    ssh: {host: rpuboard, reconnect_timeout: 5m}     # yours: an alias in the runner's SSH config
    accelerator: rpu
    infra_retries: 6
    caches: {ccache: ~/.cache/ccache}
    env: {FLAGTREE_BACKEND: rpu, TRITON_BUILD_WITH_CCACHE: true}
    setup:
      - run: pip install -r python/requirements.txt
        inputs: python/requirements.txt
      - CCACHE_DIR="$MATRIXKIT_CACHE_CCACHE" pip install --no-build-isolation -v ./python    # yours
    preflight:
      - command -v fuser
      - "! fuser -v /dev/rpu"

suites:
  unit:
    run: pytest third_party/rpu/python/test/unit     # yours
  smoke:
    run: pytest third_party/rpu/python/test/smoke    # yours
    forbid: '\d+ skipped'

ci:
  pull:
    pull_request: true
    cancel: false
    clear_cache_label: clear-cache
    install: pip install ./tools/matrixkit      # yours
