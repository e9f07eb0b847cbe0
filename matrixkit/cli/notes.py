"""What `--help` and the reference say about each command, besides its options and examples."""

NOTES: dict[str, tuple[str, ...]] = {
    "": (
        "Every command takes -v, which logs what matrixkit itself does. During a run, the log "
        "goes to `provenance/debug.log` in the record. Secrets are masked. Attach it to a bug "
        "report. A run of several cells then also prints each one's output when it ends.",
        "Every command takes -q. A run or a report then prints only what is wrong, and the "
        "verdict. Other commands leave out their progress and remarks.",
        "RUN is a run's id, a unique start or end of one, a folder of records, or `latest`. For "
        "`notify`, `--failed`, `--timings` and the history, `latest` ignores repros and runs with "
        "arguments.",
        "Output has colour only on a terminal, and none with `NO_COLOR` set or `TERM=dumb`.",
        "A crash of matrixkit exits 3. The masked traceback goes to `provenance/crash.log` in the "
        "record, or to `.matrixkit/crash.log`, or else to standard error.",
    ),
    "list": (
        "`run`, `estimate`, `prepare`, `doctor` and `ci plan` select cells in the same way. Each "
        "option narrows what the others leave. The cells that a selected cell `needs` are then "
        "added.",
        "A pattern, tag or runner that matches nothing is an error. If `--changed`, `--failed` or "
        "`--shard` leaves nothing, the run is green and says why.",
        "`--failed` keeps a red cell until it passes. Skipping it, cancelling it or removing its "
        "record does not change that. With `--from`, it keeps the cells that neither passed nor "
        "were skipped in that run.",
        "`--changed` counts committed, uncommitted, untracked and deleted files. It needs the "
        "merge base, so a shallow clone may not do.",
        "A change to the main config file or the lock file selects every cell. So does a change to "
        "an included file, unless it holds only suites: then it selects those.",
        "A change outside all discovered paths selects every cell that has no `only_if_changed`.",
        "A change inside a discovered path selects that cell, and the cells that name or import "
        "the file. A path that a program computes, or that is in a file over 256 KB, is not "
        "found. Name it under `env`, or in `only_if_changed`.",
        "Every machine computes the same shards. If you use `--timings`, give each shard the same "
        "run. It needs `--shard`, except in `estimate` and `ci plan`.",
    ),
    "run": (
        "Ctrl-C, SIGTERM and SIGHUP end all work within 7 s, and still give a summary. Under "
        "`nohup`, SIGHUP is ignored. A cell that had already ended or failed keeps its result.",
        "Words after `--` are appended to the `args` of each selected cell, as they are. Of "
        'several steps, those that name `"$@"` get them. Under Nox, write `-- -- ARGS`.',
        "A run with such arguments is not part of the history. `--failed` and `notify` ignore it. "
        "`repro --from` repeats it with its arguments.",
        "If a cell's one pytest command had a failure, the summary has a line that reruns only "
        "that test. It uses `-k` if that fits no other test, and else matrixkit's plugin: "
        "`-p matrixkit_only --only-test=ID`.",
        "`-x` stops at the first red cell that has no retry left.",
        "By default, devices limit the cells that need them, and the number of CPUs limits the "
        "rest. Under Slurm and on Kubernetes, `max_jobs` is the limit. `-j` is one limit for all "
        "cells. The order of cells is not promised.",
        "`--fresh` also pulls tags again, and builds Dockerfiles without the engine's cache. It "
        "does not pull their `FROM` again, and it obeys the lock file.",
        "With `--fresh`, a run takes no snapshot from the `registry`. With `--fresh-once ID`, it "
        "takes those that `prepare --push --fresh-once ID` built, and builds the rest again.",
        "A record in `--output DIR` is never removed. If a later run names the same folder, the "
        "earlier record moves to `.matrixkit/runs`. A folder that holds source, or that a live "
        "run uses, is refused.",
        "`--shell` writes no record, and exits with the shell's status. `--shell-on-failure` "
        "opens after the last attempt, but not after a failed set-up or preflight. The failed "
        "script's processes are gone by then.",
        "A shell keeps the cell's devices until you leave it. What you change in it is lost. "
        "Without a terminal, it reads commands from standard input. Secrets are masked, unless "
        "they appear as slowly as typing.",
        "Over SSH, a shell ends if the connection stays broken for `reconnect_timeout`. Under "
        "Slurm it ends with its job, which gives it the cell's `timeout` and ten minutes more. Of "
        "several workers, it opens on the one that failed first, or else on worker 0.",
        "For `--blame`, a failure is new if the cell passed when its code last ran. Cells that "
        "fail in the same way form a group, and the largest group goes first. Its quickest cell is "
        "searched. The other cells get the same culprit if they have that change too.",
        "Each search of `--blame` gets an equal share of the time that is left. `--blame-timeout "
        "off` sets no limit.",
    ),
    "report": (
        "While a run is live, its unfinished cells are `running` or `waiting`, and the exit status "
        "is 3. In `junit` they are `skipped`.",
        "A folder stands for every record up to four levels below it. A shard or result that is "
        "absent makes its cells `missing`.",
        "Shards that differ in commit, uncommitted edits, selection, settings, CI pipeline or "
        "number are refused. So are two records that were to run the same cell.",
        "The record of one runner gives the verdict on that runner's cells. With `CI` set, a "
        "record from another checkout is read against the cells of all runners, unless you give "
        "`--runner`.",
        "If the last run could not start, the report shows the run before it, with a warning. "
        "With `CI` set, it then exits 3.",
        "`--against` may name a folder of many runs. If the reported run is among them, only the "
        "earlier ones count.",
        "Failed tests are grouped by error, across cells. Two messages are one error if they "
        "differ only in numbers, addresses, hashes, temporary paths, test parameters or axis "
        "values. Lists are cut to fit, but totals count everything.",
        "`markdown` stays under 1,000,000 bytes, to fit a GitHub step summary. Text from cells "
        "makes no link, mention or workflow command.",
        "`html` is one file that fetches nothing. It needs a browser from 2024 or later. Its "
        "utilisation is the share of time for which cells held the devices, not how hard the "
        "devices worked.",
        "`junit` has a test suite for each suite, and a test case for each cell and each test. A "
        "`failed` or `timeout` cell is a `failure`. An `error`, `missing` or `cancelled` cell is "
        "an `error`. A failure in quarantine is `skipped`. Earlier attempts are `flakyFailure`, "
        "`flakyError`, `rerunFailure` or `rerunError`.",
        "In `junit`, a cell's class name is its suite, with `_` for `.`. A test's class name is "
        "its cell's id.",
        '`junit` adds the case "the run as a whole" if the run has no cells, or is not green '
        "although no cell is red. Logs take at most 12 MB, and tracebacks 8 MB. The file "
        "follows `junit-10.xsd`.",
    ),
    "logs": (
        "The log goes to standard output, and remarks to standard error. If the cell has not "
        "started, you get the logs of its set-up.",
    ),
    "status": (
        "It also works outside a project, and takes no lease. Pools from `accelerators` are those "
        "of this project and of the live runs.",
        "For cells on an SSH host, run it on that host. It does not show Slurm's queue or a "
        "Kubernetes cluster.",
    ),
    "cancel": (
        "It needs the right to write to the run's record, so another user's run may need `sudo`. "
        "A suspended run is resumed, so that it can stop.",
    ),
    "check": (
        "It needs no engine or network. Cells with a `skip` have no findings. A script that it "
        'cannot follow is named as "not checked in full", which does not change the exit '
        "status.",
        "It reports a lost status only if every path after the failure exits 0. So a retry loop, "
        "a failure counter or a check of the output is no finding. Where a value is unknown, it "
        "assumes that the script is right.",
        "It knows the usual programs, such as `python`, `pytest`, `torchrun`, `ctest` and `make`, "
        "and the project's own executables. Other programs count only in a script that has none "
        "of those.",
        "In a cell that can fail in another way, it accepts `|| true`, a server in the "
        "background, and a test such as `if python has_gpu.py`.",
        "It does not follow PowerShell, or shell that `ssh`, `xargs`, `make` or Python runs. Of a "
        "Python script, it sees only whether it just prints, and whether it reads arguments. With "
        "`ref` or `repo`, it reads only the config.",
        "In `setup` and `preflight`, it looks only for `unquoted-version`, `negated-status` and "
        "`crlf-script`. In `services` and `teardown`, it also looks for `absent-script`.",
    ),
    "doctor": (
        "It checks what the selected cells need: machines, the engine, the NVIDIA Container "
        "Toolkit, devices, images, mounts, shells, secrets, folders and the Hub cache. It also "
        "looks for what dead runs left, and asks the `registry` for a tag.",
        "Under 10 GiB of free disk is a warning, and under 256 MiB is a problem.",
        "It starts no container, so it cannot tell whether an image suits the driver. Use "
        "`preflight` for that.",
        "It writes nothing on an SSH host, submits no Slurm or Kubernetes job, and requests no TPU "
        "VM. So it cannot tell whether a zone has capacity.",
    ),
    "show": (
        "It needs no engine. For a list of runtimes, it shows the first.",
        "The `docker run` command works in bash, zsh and sh, and needs `tar` in the image. It "
        "passes secrets by name, so their values are not shown.",
        "That command takes no lease, has no time limit, masks nothing, and repeats set-up each "
        "time. To run a cell exactly as it ran before, use `repro`.",
    ),
    "repro": (
        "It restores the commit with its uncommitted files, the settings, the image, the Python "
        "packages and the model revisions. It fetches the commit from `origin` if needed. It "
        "works even if today's config is broken.",
        "pip gets the recorded versions as constraints. Under uv and Poetry, one more step "
        "restores them after set-up, so the earlier steps see today's versions.",
        "It first prints what differs on this machine, and what it cannot restore. At the end, it "
        "names packages that came out at another version, and says whether the cell ended as "
        "recorded.",
        "Secrets, `pass_env` values, the contents of `mounts` and `caches`, and downloads by apt, "
        "conda or curl are not recorded. Today's are used. Files from a git filter such as LFS "
        "need the same filter.",
        "On a machine with too few devices, add `--set devices=2` or `--set accelerator=none`. To "
        "run a cell from another machine here, clear its setting, as with `--set ssh=` or `--set "
        "kubernetes=`.",
        "It refuses a cell whose script held a secret, unless `--set` replaces that script.",
        "A repro is not part of the cell's history. `--failed` and `notify` ignore it.",
    ),
    "why": (
        "It runs nothing. It looks for the last pass under `--from` and among the project's own "
        "runs, and prefers one on the same runtime. If there is none before the red run, it takes "
        "the first one after.",
        "With `--against-cell`, it takes that cell from the same run, or else its latest result. "
        "Axis values then count as settings, named `matrix.AXIS`, also for `blame`.",
    ),
    "blame": (
        "It first runs the red state and the green state twice each. Then it tries one kind of "
        "difference at a time: settings, models, image, commits and packages. If none fails "
        "alone, it combines them. Then it bisects.",
        "One commit among 30 takes at most 15 runs, or 9 with `--repeat 1`. With the default, a "
        "cell that fails at random gets a culprit at most once in 1,024 searches.",
        "If some of pytest's tests passed, and at most 100 failed, the search is shorter. It runs "
        "only the failed tests, once in each state. Then it runs them again just before and with "
        "the culprit, and runs the whole cell with the culprit. So it misses an earlier change "
        "that breaks those tests only when other tests run before them.",
        "In that shorter search, one commit among 64 takes 11 runs. A test that fails at random "
        "gets a culprit at most once in 32 searches. With `--repeat`, or for a cell that has been "
        "flaky, it repeats runs as the longer search does.",
        "If the failed tests give another result when they run alone, it runs the whole cell each "
        "time. A pytest command that has none of the failed tests runs all of its tests.",
        "Two failures are the same if their status, cause and exit status match, and their "
        "evidence nearly does. Failures that print nothing cannot be told apart.",
        "It names no culprit if the cell is flaky, if either state ends differently here, or if "
        "the pass was on another branch. If the commits between cannot be built, it lists the "
        "candidates. It says when a culprit is not the only cause.",
        "Its records stay in `.matrixkit/blame/runs` until the next search. It exits 0 with a "
        "culprit, and 3 without.",
    ),
    "estimate": (
        "A cell's time is the median of its last three passes on its runtime. If it never passed, "
        "its failures count. If it has no history here, the time comes from `--timings`.",
        "It orders and packs the cells as a run does. It leaves out set-up, retries, and the wait "
        "for other runs or in a cluster's queue. Cells that would not start here do not count.",
    ),
    "prepare": (
        "It prepares a cell even if its hardware is absent. With `--push` or `CI`, only the first "
        "of a list of runtimes counts. Otherwise it chooses as a run does.",
        "Without `--push`, it builds on each cell's own machine, but rents no TPU VM. Kubernetes "
        "cells are built here. With `--push`, host and Slurm cells get only their models, as their "
        "snapshots are not images.",
        "`--push` stops before a step that has `devices` or `mounts`, or that may build in one of "
        "the `caches`. It also stops before a step that uses `MATRIXKIT_DEVICES`, if `devices: "
        "all` leaves that number unknown. It pushes what comes before, and says so.",
        "It does not count as a run: `report`, `runs` and `--failed` ignore it, and it removes no "
        "snapshot. Its logs stay in `.matrixkit/prepare` until the next time.",
    ),
    "accept": (
        "It writes the metrics that have a `tolerance`, one number to a line, and keeps the file's "
        "other entries. `--from` may name a folder of downloaded shards.",
        "Without `--from`, it takes each cell's latest run, and ignores repros and runs with "
        "arguments. If that is not the project's latest run, it never undoes a later change to the "
        "file.",
        "It refuses a cell that has no result, or that failed for any reason other than its golden "
        "values. It also refuses values that hold a secret, a cell with `repo`, a file outside the "
        "project, and a file that it cannot read. The other files are still written.",
        "Cells that share a file must agree within their tolerance.",
        "It exits 0 if the files now have the values, 1 if something was refused, and 2 if no "
        "selected cell ran with golden values.",
    ),
    "init": (
        "It keeps a config that exists. To a noxfile it adds one function, and changes no other "
        "line. If that would break the file, it leaves the file alone and says why.",
    ),
    "lock": (
        "NAME is an image or a model, with or without its tag or revision, or a cell's id. Pins "
        "that no cell uses are dropped.",
        "It pins each `image`, the images in a Dockerfile's `FROM`, `COPY --from` and `RUN "
        "--mount`, and `models`. It does not pin `ref`, Python packages, `# syntax`, or an image "
        "name that depends on a platform argument.",
        "It pulls nothing. It asks the registry through Docker, with the credentials of `docker "
        "login`. What cannot be looked up keeps its pin, and the exit status is 3.",
    ),
    "notify": (
        "`when: failure` sends if the run is not green. `when: change` sends if a cell turned red "
        "or was fixed, or a test newly failed. It also sends when it cannot tell, as for missing "
        "cells.",
        "A message lists up to five errors of failed tests, and up to eight groups of cells, with "
        "new failures first. It links to the GitHub Actions, GitLab, Buildkite or Jenkins run.",
        "Throttling, server errors and failed connections get three more tries. A request with no "
        "reply in 20 s is not repeated, because it may have arrived. Redirects are not followed. "
        "Proxy variables and `REQUESTS_CA_BUNDLE` apply.",
        "One webhook's fault does not stop the others. If Lark refuses a card that has mentions, "
        "it is sent again without them. If a Lark bot requires a keyword, use `matrixkit`.",
    ),
    "clean": (
        "It removes the outputs that cells left for `needs`, except those of live runs.",
        "It removes the containers and files of dead runs, idle host workspaces, replaced `build` "
        "images that are over a day old, and snapshots of checkouts that no longer exist. An image "
        "whose `args` or `target` are no longer used goes after a week. Base images, BuildKit's "
        "cache, the Hub cache and `caches` stay.",
        "With a `registry`, it removes a `build` image that has had no snapshot or run for a week. "
        "It removes nothing from the registry.",
        "It also removes the download caches of deleted checkouts, and with `--all` this one's.",
        "It keeps the latest run, each cell's last pass, and the latest run of each cell that is "
        "still red. `--all` removes those too.",
        "It visits each SSH host in the config, and removes the folders of checkouts that have not "
        "used it for 30 days.",
        "It cancels the Slurm jobs and deletes the Kubernetes Jobs that dead runs left.",
        "In each project and zone of the config, it deletes matrixkit's TPU VMs whose `ttl` is "
        "over, or whose run on this machine has died. It exits 3 if it cannot list a zone or "
        "delete a VM.",
    ),
    "ci github": (
        "It replaces or removes only files that start with its own header line. A project in a "
        "subfolder, or a config with another name, adds a suffix to the names of the workflow and "
        "its report job.",
        "Without `install`, a workflow installs matrixkit from the git URL and commit, or the "
        "archive URL, that your copy came from. It adds the extras that it needs, and leaves out "
        "passwords.",
        "With a `registry`, a `prepare` job on `report_runner` pushes the snapshots before the "
        "shards start. If it fails, they build their own. A pull request has no such job, and "
        "only its Kubernetes cells push. For `ghcr.io`, name `GITHUB_TOKEN` under `secrets`, and "
        "log in with it.",
        "It exits 2 if your copy came from a folder, an index, a URL with a query, or an address "
        "that the runner cannot reach. Set `install` then, and also if the copies in your team "
        "differ.",
    ),
    "ci plan": (
        "A pipeline follows the entry that `--workflow` names, or the only one. Patterns or tags "
        "that you type replace its `select` and `tag`. With `pull_request: true`, a pull request "
        "runs only what it can affect. `schedule`, `push`, `secrets`, `checkout_token`, "
        "`hub_cache` and `clear_cache_label` are for GitHub.",
        "A scheduled run uses `--fresh`. A scheduled or pushed run leaves history for its branch, "
        "unless it has `--changed` or `--failed`. Every run notifies, except for a pull request.",
        "With a `registry`, a run begins with a `prepare` job, as on GitHub. A pull request has "
        "none. Do not give its jobs a login that can push, unless it has Kubernetes cells.",
        "Jobs need bash, git and tar, on Linux or macOS. Without `install`, they install matrixkit "
        "from the URL that your copy came from, or else use the one on their `PATH`.",
        "Jobs take no file from the job that printed them. Each selects the cells again, and there "
        "is no verdict if they get other cells. `--changed` leaves out untracked files.",
        "Records and reports are artifacts, under `.matrixkit/ci`. On Buildkite each record is one "
        "archive, and the report is also an annotation.",
        "On GitLab, jobs use the `image` of the job that printed them. To change that, add a file "
        "with your own `default` to the trigger's `include`. A first job, `history`, hands out the "
        "last results. If several runners fit `report_runner`, they need a shared cache.",
        "On Buildkite, the first label without `=` is the queue, and another one such as `big` "
        "means `big=true`. Upload with interpolation on, as it is by default.",
        "A plan has at most 256 shards. A GitLab pipeline has at most 2 MB, and a Buildkite step "
        "120 kB. The ids for `--failed` and the durations for `--timings` are written into each "
        "shard, and count toward these sizes.",
    ),
}
