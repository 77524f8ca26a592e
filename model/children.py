"""What a child Python needs to find our packages."""

import os
from pathlib import Path


def own_path_first() -> dict[str, str]:
    """With `python -P`, this makes `model` ours, whatever the working directory holds."""
    path = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, path))}
