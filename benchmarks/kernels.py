"""Times the forward and the backward of every contender on one row."""

import statistics

from cudnn_attn.tuning.timing import race

from . import peers
from .rows import KERNEL_ROWS, Problem

PASSES = ("forward", "backward")


def measure(row, chosen, repeats):
    """The `cudnn` engine, whatever the default is."""
    chosen = [peer for peer in chosen if peer != "cudnn"]
    return compare(Problem(row), row.title, chosen, repeats, peers.on_cudnn)


def compare(problem, title, chosen, repeats, ours=peers.ours):
    return timed(title, *contenders(problem, chosen, ours), repeats)


def contenders(problem, chosen, ours=peers.ours):
    """Both passes of ours and of each chosen peer, once checked, and why any peer is left out."""
    calls, skipped = {peers.OURS: checked(problem, ours)}, {}
    for name, contender in (item for peer in chosen for item in peers.PEERS[peer].items()):
        try:
            calls[name] = checked(problem, contender)
        except Exception as error:  # a peer that is missing, refuses or is wrong gets no time
            skipped[name] = f"{type(error).__name__}: " + str(error).partition("\n")[0][:120]
    return calls, skipped


def timed(title, calls, skipped, repeats):
    result = {"title": title, "skipped": skipped}
    for i, direction in enumerate(PASSES):
        result[direction] = microseconds({n: c[i] for n, c in calls.items() if c[i]}, repeats)

    print(f"\n{title:36}forward  backward  (microseconds)")
    for name in calls:
        print(f"  {name:32}", *(f"{result[d].get(name, '-'):>8}" for d in PASSES))
    for name, reason in skipped.items():
        print(f"  {name:32} skipped, {reason}")
    return result


def checked(problem, contender):
    forward, backward = contender(problem)
    problem.check(forward(), *(backward() if backward else ()))
    return forward, backward


def microseconds(calls, repeats, digits=None):
    """Median GPU times, from a cold L2 cache, by the timer that `tune` uses."""
    race(calls, 2)
    return {name: round(times.gpu, digits) for name, times in race(calls, repeats).items()}


def worst_of(speeds):
    worst = min(speeds, key=speeds.get)
    return f"{speeds[worst]}, {worst}"


def mean_and_worst(title, speeds, of_mean, target_of_worst):
    """A summary's two lines on these speeds, if there are any."""
    if not speeds:
        return {}
    return {
        f"{title}: {of_mean}": round(statistics.geometric_mean(speeds.values()), 3),
        f"{title}: the worst of {len(speeds)} (target: {target_of_worst})": worst_of(speeds),
    }


def summarise(rows):
    summary, over_raw, over_flash_2 = {}, {}, []
    (flash_2,) = peers.PEERS["fa2"]
    for name, row in rows.items():
        for direction in PASSES:
            times = row[direction]
            if raw := [times[each] for each in peers.PEERS["raw"] if each in times]:
                over_raw[f"{name} {direction}"] = round(times[peers.OURS] / min(raw), 3)
        if KERNEL_ROWS[name].d == 128 and flash_2 in row["backward"]:
            theirs, ours = (sum(row[d][who] for d in PASSES) for who in (flash_2, peers.OURS))
            over_flash_2.append(theirs / ours)
    if over_raw:
        summary["time over the best raw graph"] = over_raw
        summary["the worst of those (target: at most 1.05)"] = max(over_raw.values())
    if over_flash_2:
        mean = round(statistics.geometric_mean(over_flash_2), 2)
        summary["speed over FlashAttention-2 at d = 128 (target: at least 1.5)"] = mean
    return summary
