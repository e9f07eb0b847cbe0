# Written by `matrixkit ci github` from matrixkit.yaml. Edit that, and write this again.
name: matrixkit weekly
on:
  schedule:
    - cron: 17 16 * * 6
  workflow_dispatch:
    inputs:
      patterns:
        description: 'Cells to run, such as suite/*, with spaces between. Empty: the usual ones'
        type: string
        required: false
permissions: {}
concurrency:
  group: matrixkit-weekly-${{ github.event_name }}-${{ github.event_name == 'workflow_dispatch' && github.run_id || github.ref }}
  cancel-in-progress: false
defaults:
  run:
    shell: bash
jobs:
  plan:
    name: plan
    runs-on:
      - ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: read
      actions: read # For the history.
    outputs:
      jobs: ${{ steps.plan.outputs.jobs }}
    steps:
      - name: Check out
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          submodules: recursive
      - name: Install matrixkit
        run: |
          python3 -m venv "$RUNNER_TEMP/matrixkit-venv"
          export VIRTUAL_ENV="$RUNNER_TEMP/matrixkit-venv"
          programs="$VIRTUAL_ENV/bin"
          [ -d "$programs" ] || programs="$VIRTUAL_ENV/Scripts"
          echo "$programs" >> "$GITHUB_PATH"
          PATH="$(cd "$programs" && pwd):$PATH"
          pip install .
      - name: Fetch the last run's results
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          work="$RUNNER_TEMP/matrixkit"
          matrixkit ci fetch matrixkit-history-weekly --output "$work/plan/previous"
      - name: Plan
        env:
          MATRIXKIT_PATTERNS: ${{ inputs.patterns }}
        run: |
          work="$RUNNER_TEMP/matrixkit"
          options=()
          read -ra typed <<< "${MATRIXKIT_PATTERNS//$'\n'/ }"
          # A leading - becomes the wildcard [-], so that no pattern is read as an option.
          if [ "${#typed[@]}" != 0 ]; then options=("${typed[@]/#-/[-]}"); fi
          options+=(--runtime=cpu)
          if [ -d "$work/plan/previous" ]; then options+=(--timings "$work/plan/previous"); fi
          jobs=$(matrixkit ci plan --shards 2 \
            --default-runner=ubuntu-latest --idle-runner=ubuntu-latest \
            --output "$work/plan/record" "${options[@]}")
          if [ "$jobs" = "[]" ]; then echo jobs=none >> "$GITHUB_OUTPUT"; exit; fi
          # GitHub withholds an output that holds any line of a secret, such as a lone brace.
          # So the jobs go as one JSON string, in which braces and brackets are escaped.
          jobs=$(sed -e 's/[\\"]/\\&/g' -e 's/{/\\u007b/g' -e 's/}/\\u007d/g' \
            -e 's/\[/\\u005b/g' -e 's/]/\\u005d/g' <<< "$jobs")
          printf 'jobs="%s"\n' "$jobs" >> "$GITHUB_OUTPUT"
        id: plan
      - name: Keep the plan
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: matrixkit-plan
          path: ${{ runner.temp }}/matrixkit/plan
          include-hidden-files: true
          overwrite: true
          if-no-files-found: error
  shards:
    name: shard ${{ matrix.shard }} on ${{ join(matrix.runs_on, ', ') }}
    needs: plan
    if: ${{ needs.plan.outputs.jobs != '' && needs.plan.outputs.jobs != 'none' }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(fromJSON(needs.plan.outputs.jobs)) }}
    runs-on: ${{ matrix.runs_on }}
    timeout-minutes: 360
    permissions:
      contents: read
    steps:
      - name: Check out
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          submodules: recursive
      - name: Install matrixkit
        run: |
          python3 -m venv "$RUNNER_TEMP/matrixkit-venv"
          export VIRTUAL_ENV="$RUNNER_TEMP/matrixkit-venv"
          programs="$VIRTUAL_ENV/bin"
          [ -d "$programs" ] || programs="$VIRTUAL_ENV/Scripts"
          echo "$programs" >> "$GITHUB_PATH"
          PATH="$(cd "$programs" && pwd):$PATH"
          pip install .
      - name: Fetch the plan
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: matrixkit-plan
          path: ${{ runner.temp }}/matrixkit/plan
      - name: Keep the Hugging Face cache
        if: ${{ runner.environment == 'github-hosted' && env.SHAREABLE == 'true' }}
        env:
          SHAREABLE: ${{ secrets.HF_TOKEN == '' }}
        uses: actions/cache@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
        with:
          path: ~/.cache/huggingface/hub
          key: matrixkit-weekly-hub-${{ matrix.number }}-${{ hashFiles('matrixkit.yaml', 'matrixkit.lock') }}
          restore-keys: matrixkit-weekly-hub-${{ matrix.number }}-
      - name: Run the cells
        env:
          MATRIXKIT_PATTERNS: ${{ inputs.patterns }}
          MATRIXKIT_RUNNER: ${{ matrix.runner }}
          MATRIXKIT_SHARD: ${{ matrix.shard }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: |
          work="$RUNNER_TEMP/matrixkit"
          options=()
          read -ra typed <<< "${MATRIXKIT_PATTERNS//$'\n'/ }"
          # A leading - becomes the wildcard [-], so that no pattern is read as an option.
          if [ "${#typed[@]}" != 0 ]; then options=("${typed[@]/#-/[-]}"); fi
          options+=(--runtime=cpu)
          if [ -d "$work/plan/previous" ]; then options+=(--timings "$work/plan/previous"); fi
          if [ "$GITHUB_EVENT_NAME" = schedule ]; then options+=(--fresh); fi
          unset GITHUB_STEP_SUMMARY  # The report job writes the one summary.
          # A cancel signals only the step's first process.
          exec matrixkit run --runner="$MATRIXKIT_RUNNER" \
            --shard "$MATRIXKIT_SHARD" --output "$work/record" "${options[@]}"
        timeout-minutes: 345
        continue-on-error: ${{ !matrix.decisive }}
      - name: Rename files that an artifact cannot hold
        if: ${{ always() }}
        run: |
          refused=$'[":<>|*?\r\n]'
          find "$RUNNER_TEMP/matrixkit/record" -depth -name "*$refused*" -print0 |
            while IFS= read -rd '' path; do
              name=${path##*/}
              mv -T --backup=numbered "$path" "${path%/*}/${name//$refused/_}"
            done
        continue-on-error: true
      - name: Keep the record
        if: ${{ always() }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: matrixkit-shard-${{ matrix.number }}
          path: ${{ runner.temp }}/matrixkit/record
          include-hidden-files: true
          overwrite: true
          if-no-files-found: error
      - name: Clean up
        if: ${{ always() }}
        run: matrixkit clean
        continue-on-error: true
  report:
    name: weekly report
    needs:
      - plan
      - shards
    if: ${{ always() }}
    runs-on:
      - ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: read
    steps:
      - name: Check out
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          submodules: recursive
      - name: Install matrixkit
        run: |
          python3 -m venv "$RUNNER_TEMP/matrixkit-venv"
          export VIRTUAL_ENV="$RUNNER_TEMP/matrixkit-venv"
          programs="$VIRTUAL_ENV/bin"
          [ -d "$programs" ] || programs="$VIRTUAL_ENV/Scripts"
          echo "$programs" >> "$GITHUB_PATH"
          PATH="$(cd "$programs" && pwd):$PATH"
          pip install .
      - name: Fetch the plan
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: matrixkit-plan
          path: ${{ runner.temp }}/matrixkit/plan
      - name: Fetch the shards
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: matrixkit-shard-*
          path: ${{ runner.temp }}/matrixkit/run/shards
        continue-on-error: true
      - name: Report
        env:
          MATRIXKIT_SHARDS: ${{ needs.shards.result }}
          MATRIXKIT_PLAN_WITHHELD: ${{ needs.plan.result == 'success' && needs.plan.outputs.jobs == '' }}
        run: |
          work="$RUNNER_TEMP/matrixkit"
          runs=("$work/run/plan" "$work/run")
          if [ -d "$work/plan/previous" ]; then runs+=(--against "$work/plan/previous"); fi
          mkdir -p "$work/run" "$work/report"
          mv "$work/plan/record" "$work/run/plan"
          status=0
          matrixkit report "${runs[@]}" --format text || status=$?
          if [ "$status" != 0 ] && [ "$MATRIXKIT_PLAN_WITHHELD" = true ]; then
            why="No shard ran: GitHub withheld the plan, because it contains a line of a secret. Store each secret as one line (jq -c, or base64), and no short or common value as a secret."
            echo "::error::$why"
            printf '\n%s\n' "$why" >> "$GITHUB_STEP_SUMMARY"
          fi
          if [ "$status" = 0 ] && [[ ! $MATRIXKIT_SHARDS =~ ^(success|skipped)$ ]]; then
            echo "::error::The records are green, but a job that was to write one failed."
            exit 3
          fi
          for each in json:report.json junit:junit.xml; do
            matrixkit report "${runs[@]}" --format "${each%:*}" \
              > "$work/report/${each#*:}" || true
          done
          copy="$work/report/records"
          cp -al "$work/run" "$copy" || true
          if [ "$(du -sm "$work/run" | cut -f1)" -gt 200 ]; then
            find "$copy" -name 'attempt-*-artifacts' -prune -exec rm -rf {} + || true
          fi
          matrixkit report "$copy/plan" "$copy" "${runs[@]:2}" --format html \
            -o "$work/report/report.html" || true
          if [ -s "$work/report/report.json" ]; then echo read=true >> "$GITHUB_OUTPUT"; fi
          exit "$status"
        id: report
      - name: Keep the reports
        if: ${{ always() && steps.report.outputs.read == 'true' }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: matrixkit-report
          path: ${{ runner.temp }}/matrixkit/report
          include-hidden-files: true
          overwrite: true
          if-no-files-found: error
      - name: Write the results for the next run
        if: ${{ always() && steps.report.outputs.read == 'true' && (github.event_name == 'schedule' || github.event_name == 'push') }}
        run: |
          work="$RUNNER_TEMP/matrixkit"
          runs=("$work/run/plan" "$work/run")
          if [ -d "$work/plan/previous" ]; then runs+=(--against "$work/plan/previous"); fi
          matrixkit ci history "${runs[@]}" --output "$work/history"
      - name: Keep them
        if: ${{ always() && steps.report.outputs.read == 'true' && (github.event_name == 'schedule' || github.event_name == 'push') }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: matrixkit-history-weekly
          path: ${{ runner.temp }}/matrixkit/history
          include-hidden-files: true
          overwrite: true
          if-no-files-found: error
