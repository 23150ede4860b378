"""A checkpoint that the release's `mcore.pretrain` saved resumes as it did in the release."""

import contextlib
import json
import runpy
import shutil
import sys
from pathlib import Path

import torch.distributed as dist

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.mcore.test_pretrain import ARGUMENTS, EXAMPLE, needs_training, torchrun
from tests.release.stored import contents, joined, roughly, unpack

TINY = (
    "--num-layers 1 --hidden-size 4 --num-attention-heads 1 --seq-length 4 --vocab-size 15 "
    "--make-vocab-size-divisible-by 1 --train-iters 4 --eval-iters 0 --use-distributed-optimizer"
)


def run_rank(folder, options):
    """Leaves this rank's rows after each step in a file."""
    from megatron.core.enums import ModelType
    from megatron.training.callbacks import CallbackManager

    from megatron_dynemb import mcore

    example, steps, callbacks = runpy.run_path(str(EXAMPLE)), [], CallbackManager()
    sys.argv[1:] = f"{ARGUMENTS} {TINY} {options}".split()
    for event in ("on_data_init_start", "on_train_step_end"):
        callbacks.register(event, lambda context: steps.append(contents(*context.model)))
    with contextlib.chdir(folder):  # Megatron stores the paths that it is given
        arguments = example["configure"](), example["datasets"], ModelType.encoder_or_decoder
        mcore.pretrain(*arguments, example["forward_step"], callbacks=callbacks)
    (folder / f"rows-{dist.get_rank()}.json").write_text(json.dumps(steps))


def rows_by_step(folder, options):
    """From before the first step that the job takes."""
    torchrun(__file__, folder, options)
    by_rank = []
    for file in sorted(folder.glob("rows-*.json")):
        by_rank.append(json.loads(file.read_text()))
        file.unlink()
    return list(map(joined, zip(*by_rank, strict=True)))


def write(folder):
    steps = rows_by_step(folder, "--save run --save-interval 2")
    shutil.rmtree(folder / "run" / "iter_0000004")
    return steps[2], steps[4]


@needs_training
def test_rows_and_state_come_back(tmp_path):
    saved, trained = unpack("pretrain", tmp_path)
    loaded, _, resumed = rows_by_step(tmp_path, "--load run --ckpt-step 2")
    assert loaded == saved
    assert resumed == roughly(trained)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), sys.argv[2])
