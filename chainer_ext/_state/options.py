"""What the usual names of command-line options say about their effect on a training's result."""

from __future__ import annotations

import re

_OPERATIONAL = re.compile(
    r"(no_?|n_|num_|max_|use_)?"
    r"(resume\w*|autoload|gpus?|gpu_ids?|cuda|devices?|communicator|(local_)?rank|host|port"
    r"|epochs?|iters?|iterations?|steps|workers|processes|threads|loaderjob|time_limit"
    r"|out|output|(out|output|results?|save)_?(dir|folder|path)|frequency"
    r"|(log|print|display|snapshot|checkpoint|save)_?(interval|every|freq|dir|file|level)?"
    r"|plot|progress(_?bar)?|verbose|quiet|debug|\w*(api_?key|password)|token)"
)


def is_operational(option: str) -> bool:
    """Say whether it sets where, how long or how loudly a script trains, and not what."""
    return bool(_OPERATIONAL.fullmatch(_plain(option)))


def is_seed(option: str) -> bool:
    return _plain(option).rpartition("_")[2] == "seed"


def _plain(option: str) -> str:
    return option.lstrip("-").replace("-", "_").lower()
