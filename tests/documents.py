"""Changes to JSON documents, one value at a time."""

import copy
import json


def json_paths(part, path=()):
    """The keys that lead to each value in a document."""
    steps = part if isinstance(part, dict) else range(len(part)) if isinstance(part, list) else []
    return [x for step in steps for x in [(*path, step), *json_paths(part[step], (*path, step))]]


def changed_json(document, path, value):
    document = part = copy.deepcopy(document)
    for step in path[:-1]:
        part = part[step]
    part[path[-1]] = value
    return json.dumps(document, separators=(",", ":"))
