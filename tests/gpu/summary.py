"""What was tested on what, for a user to send to us."""

from collections import Counter


def describe(machine):
    facts = machine.facts
    gpus = [f"{count} x {name}" for name, count in Counter(facts["gpus"]).items()]
    sharing = ", shared by all ranks" if len(facts["gpus"]) == 1 else ""
    return {
        "Paceline": machine.version,
        "Python": facts["python"],
        "PyTorch": facts["torch"],
        "CUDA": facts["cuda"],
        "NCCL": facts["nccl"],
        "driver": machine.driver,
        **facts["libraries"],
        "device": ", ".join(gpus) + sharing or f"CPU ({facts['cpu']})",
    }


def show(machine, results, seconds):
    for result in results:
        if result.evidence:
            print(f"\n--- {result.name} failed\n{result.evidence}")
    print("\n--- summary")
    for name, value in describe(machine).items():
        print(f"{name:14}{value or 'none'}")
    print()
    width = max(len(result.name) for result in results)
    for result in results:
        how = f"{machine.backend} {result.seconds:4.0f}s" if result.seconds else ""
        line = f"{result.name:{width}}  {result.outcome:7}  {how:10}  {result.remark[:200]}"
        print(line.rstrip())
    counts = Counter(result.outcome for result in results)
    totals = ", ".join(f"{counts[it]} {it}" for it in ("passed", "failed", "not run"))
    print(f"\n{totals}, on {machine.backend}, in {seconds:.0f}s")
