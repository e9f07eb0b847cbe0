import json


def blame(checkout, cell="s", *words):
    done = checkout.matrixkit("blame", cell, "--json", *words)
    assert done.out, done.err
    return json.loads(done.out)


def test_one_commit_among_thirty(checkout):
    checkout.configure(suites={"s": {"run": "grep -q good state"}})
    checkout.write({"state": "good"}).commit()
    checkout.run().exits(0)
    commits = [
        checkout.write({"n": str(n), "state": "good" if n < 19 else "bad"}).commit(f"step {n}")
        for n in range(30)
    ]
    checkout.run().exits(1)

    found = blame(checkout)

    assert (found["culprit"]["kind"], found["culprit"]["after"]) == ("commit", commits[19])
    assert found["runs"] <= 5 + 8
    assert checkout.git("status", "--porcelain") == ""
