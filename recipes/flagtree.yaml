# For flagos-ai/FlagTree's workflow rpu3.6-build-and-test.yml. It follows no one commit exactly.
# The nearest that was compared is 0c0b3bb7. That one builds from the root, already locks the whole
# board, and has no step for drafts or for clearing caches.
#
# It builds one back end on its board, from a new copy of the source, and runs two cells there in
# turn. The build command and the tests' paths are placeholders. See docs/ssh.md for the board.
# - Drafts are always skipped, and proxy settings always pass. Real failures are not retried.
# - A dropped connection is taken up again for reconnect_timeout. After that, infra_retries applies.
# - The workflow kills leftover processes that hold /dev/rpu. A cell's own end before its lease
#   does, and matrixkit kills no others: preflight names them, and the cell is an error.
# - In CI, a missing /dev/rpu is an error. forbid fails a smoke test that skips itself.
#
# Problems of the workflow that this avoids:
# - Its lock was for each pull request. Here every runner leases the board, on the board itself.
# - A command's own exit 255 looked like a dropped link. Here the status never comes from ssh.
# - It cleared the cache on the wrong machine. Here caches are cleared where the cells run.
# - It took *.txt for documentation, so a changed requirements file skipped CI. A set-up step's
#   inputs always select its cells, and 'matrixkit check' finds such a filter
#   (unwatched-requirements).
# - It had no time limit.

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
