"""Breaking a kernel on purpose fails the harness. One build holds all breaks, behind a switch."""

import hashlib
import re
import subprocess
import sys
from typing import NamedTuple

import pytest

from tests.emulation import build

WRONG = "not equal|not close|do not match"


class Mutant(NamedTuple):
    file: str
    expression: str
    broken: str
    scenario: str
    caught_as: str


MUTANTS = {
    "a dropped __syncwarp": Mutant("segmented_sum.cu", "team.sync()", "void()", "training", WRONG),
    "a sync of the whole warp": Mutant(
        "accumulate.cu", "team.sum(size)", "__shfl_sync(~0U, size, 31)", "training", f"lane|{WRONG}"
    ),
    "a hot key's span one short": Mutant(
        "segmented_sum.cu", "i % kSpan == 0", "(i + 1) % kSpan == 0", "hot keys", WRONG
    ),
    "a sum that starts from garbage": Mutant(
        "segmented_sum.cu", "touched ? row : nullptr", "row", "training", WRONG
    ),
    "a long bag out of order": Mutant(
        "pool.cu",
        "__shfl_sync(warp.mask, word, lane)",
        "__shfl_sync(warp.mask, word, lane ^ 1)",
        "long bags",
        WRONG,
    ),
    "an atomic made plain": Mutant(
        "slots.cu",
        "atomicCAS(word_of(entry), seen, mine)",
        "*word_of(entry) = mine, seen",
        "full buckets",
        f"illegal address|{WRONG}",
    ),
    "the first of equal keys does not win": Mutant(
        "slots.cu", "word < mine", "false", "full buckets", WRONG
    ),
    "a bound off by one": Mutant(
        "slots.cu", "run.end - run.begin", "run.end - run.begin + 1", "training", "illegal address"
    ),
    "a bag's first id goes to the bag before": Mutant(
        "bags.cu", "positions[at] < position", "positions[at] <= position", "split bags", WRONG
    ),
    "the owners' parts out of order": Mutant(
        "bags.cu", "job.terms[t]", "job.terms[sum.num_terms - t]", "row sums", WRONG
    ),
    "a stale entry is evicted": Mutant(
        "shortlist.cu", "*shard.scores.at<int64_t>(row) == entry.score", "true", "queue", WRONG
    ),
    "a count of uses that starts again": Mutant(
        "admission.cu", "static_cast<float>(uses)", "0.0f", "admission", WRONG
    ),
    "a single use does not score": Mutant(
        "scores.cu", "job.set.uses[slot] <= 1", "job.set.uses[slot] <= 2", "eviction", WRONG
    ),
    "a hot row stays on the host": Mutant(
        "tiers.cu", "displaces(-hot.score, cold.score)", "false", "promotion", WRONG
    ),
    "an average that is rounded alike in each step": Mutant(
        "shard_list.cu", "times[t]", "0", "averages", WRONG
    ),
    "a search that is off by one": Mutant(
        "pivots.cu", "totals[at]", "totals[at] + 1", "search", WRONG
    ),
    "squares without weight decay": Mutant(
        "row_squares.cu", "job.u.weight_decay != 0", "false", "row squares", WRONG
    ),
    "a download that does not wait": Mutant(
        "context.cu", "cudaStreamSynchronize(stream_)", "cudaSuccess", "full buckets", "."
    ),
}
SWITCH = 'extern "C" { [[gnu::weak, gnu::visibility("default")]] int mutant; }\n'


def mutated(file):
    source = (build.CSRC / "cuda" / file).read_text()
    for number, (name, mutant) in enumerate(MUTANTS.items(), 1):
        if mutant.file == file:
            assert source.count(mutant.expression) == 1, f"{name}: {file} has changed"
            choice = f"(mutant == {number} ? ({mutant.broken}) : ({mutant.expression}))"
            source = source.replace(mutant.expression, choice)
    copy = build.CACHE / hashlib.sha256(source.encode()).hexdigest()[:16] / file
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(SWITCH + source)
    return copy


@pytest.fixture(scope="module")
def fates(emulated):
    library = build.module(replaced={each.file: mutated(each.file) for each in MUTANTS.values()})
    wanted = [f"{number}:{each.scenario}" for number, each in enumerate(MUTANTS.values(), 1)]
    controls = [f"0:{scenario}" for scenario in {each.scenario for each in MUTANTS.values()}]
    command = [sys.executable, "-m", "tests.emulation.isolated", library, *controls, *wanted]
    done = subprocess.run(command, cwd=build.ROOT, capture_output=True, text=True, timeout=280)
    lines = done.stdout.splitlines()
    assert lines[: len(controls)] == ["survived"] * len(controls), done.stderr
    return dict(zip(MUTANTS, lines[len(controls) :], strict=True))


@pytest.mark.parametrize("name", MUTANTS)
def test_the_break_is_caught(fates, name):
    assert fates[name] != "survived"
    assert re.search(MUTANTS[name].caught_as, fates[name])
