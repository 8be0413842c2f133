"""A first run, on public images that ship with the package."""

import itertools
from importlib import resources
from pathlib import Path

from hushtune.api.finetuning import prepare
from hushtune.data import load_data
from hushtune.options.finetune import FinetuneOptions
from hushtune.runs.release import Run
from hushtune.support import console

IMAGE_SIZE = 112
_EXAMPLES = 5


def demo(out: Path) -> tuple[Run, Path]:
    """The run, and a folder of images to try it on. If ``out`` is taken, the run goes beside it."""
    names = itertools.chain([out], (Path(f"{out.resolve()}-{number}") for number in itertools.count(2)))
    free = next(path for path in names if not path.exists() or (path.is_dir() and not any(path.iterdir())))
    if free != out:
        console.note(f"{out} is taken, so this run goes to {free}.")
    with resources.as_file(resources.files("hushtune") / "demo_data") as folder:
        options = FinetuneOptions.build(
            epsilon=1.0,
            out=free,
            tune="lp",
            image_size=IMAGE_SIZE,
            classes=folder / "classes.txt",
            dataset="hushtune-demo",
        )
        console.note("Probing DINOv2-small on a slice of Fashion-MNIST at epsilon 1. The first run downloads 88 MB.")
        data = load_data(folder / "fashion.npz", options)
        run = prepare(data, options).run()
        examples = free / "private" / "examples"
        examples.mkdir()
        assert data.test is not None
        for index in range(_EXAMPLES):
            data.test.image(index).save(examples / f"{index}-{data.test.classes[data.test.labels[index]]}.png")
    return run, examples
