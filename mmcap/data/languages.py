"""Choosing among the languages of a data set."""

from mmcap.base.errors import MmcapError, some, unknown


def choose_language(key: str, given: str | None, choices: list[str]) -> str:
    """The language given as `key`, else the only one, else English."""
    if not choices:
        raise MmcapError(
            f"the data set has no language for {key}. A source needs captions in two languages."
        )
    if given is None and (len(choices) == 1 or "en" in choices):
        return "en" if "en" in choices else choices[0]
    if given is None:
        raise MmcapError(f"set {key} to one of the data set's languages: {some(choices, 20)}.")
    if given not in choices:
        raise unknown(key, given, choices)
    return given
