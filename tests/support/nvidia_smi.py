"""A stand-in for nvidia-smi, which answers from state.json beside it.

Its formats, and the fields that each driver has, follow the captures of drivers 590 to 610 in the
nvidia_gpu_exporter project. What it does about faulty cards follows users' reports.
"""

import fcntl
import json
import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))


def option(name):
    return next((word.partition("=")[2] for word in sys.argv if word.startswith(f"{name}=")), None)


def leave(status, *lines):
    print(*lines, sep="\n", end="\n" if lines else "")
    sys.exit(status)


def table(fields, known, rows):
    for field in fields.split(","):
        if field not in known:
            leave(2, f'Field "{field}" is not a valid field to query.', "")
    assert option("--format") == "csv,noheader,nounits"
    return [", ".join(str(row[field]) for field in fields.split(",")) for row in rows]


def is_locked(path):
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def contexts():
    """The live processes in which the stand-in for libcuda has made a context."""
    for name in os.listdir(f"{HERE}/contexts"):
        pid, gpu_uuid, _ = name.split(" ")
        path = f"{HERE}/contexts/{name}"
        if not is_locked(path):
            continue
        yield {
            "gpu_uuid": gpu_uuid,
            "pid": pid,
            "process_name": "python",
            "used_gpu_memory": 520 + os.path.getsize(path),
            "type": "C",
        }


def process_report(processes):
    lines = ["    Processes"]
    for process in processes:
        lines += [
            "        GPU instance ID                   : N/A",
            "        Compute instance ID               : N/A",
            f"        Process ID                        : {process['pid']}",
            f"            Type                          : {process['type']}",
            f"            Name                          : {process['process_name']}",
        ]
    return lines


def main():
    with open(f"{HERE}/calls", "a") as calls:
        print(*sys.argv[1:], file=calls)
    with open(f"{HERE}/state.json") as file:
        state = json.load(file)
    if state["failure"]:
        leave(*state["failure"])
    gpus, complaints = state["gpus"], []
    if chosen := option("--id"):
        gpus = [gpu for gpu in gpus if {str(gpu["index"]), gpu["uuid"]} & {*chosen.split(",")}]
    if not gpus:
        leave(6, "No devices were found")
    for gpu in gpus:
        if gpu["lost"]:
            address = gpu["pci.bus_id"][4:]
            line = f"Unable to determine the device handle for GPU{address}: Unknown Error"
            if gpu["lost"] == "fatally":
                leave(255, line)
            complaints.append(line)
    status = state["warning"][0]
    complaints += state["warning"][1:]
    known = gpus[0]
    gpus = [gpu for gpu in gpus if not gpu["lost"]]
    uuids = [gpu["uuid"] for gpu in gpus]
    live = list(contexts())
    for gpu in gpus:
        for each in live:
            if each["gpu_uuid"] == gpu["uuid"]:
                gpu["memory.used"] += each["used_gpu_memory"]
    processes = [each for each in [*state["processes"], *live] if each["gpu_uuid"] in uuids]
    if fields := option("--query-gpu"):
        leave(status, *table(fields, known, gpus), *complaints)
    if fields := option("--query-compute-apps"):
        if state["no_process_list"]:
            leave(*state["no_process_list"])
        known = ("gpu_uuid", "pid", "process_name", "used_gpu_memory")
        computing = [each for each in processes if "C" in each["type"]]
        leave(status, *table(fields, known, computing), *complaints)
    if sys.argv[1:] == ["-q", "-d", "PIDS"]:
        leave(status, *process_report(processes))
    leave(status, f"state of {chosen}")


if __name__ == "__main__":
    main()
