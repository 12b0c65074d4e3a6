"""Checks a path and some replies against the discovery document of the Cloud TPU API."""

import json
import re
import sys
from importlib import resources

documents = resources.files("googleapiclient") / "discovery_cache" / "documents"
api = json.loads((documents / "tpu.v2.json").read_text())
get = api["resources"]["projects"]["resources"]["locations"]["resources"]["nodes"]["methods"]["get"]
TYPES = {"string": str, "integer": int, "boolean": bool, "array": list, "object": dict}


def check(value, schema):
    schema = api["schemas"].get(schema.get("$ref"), schema)
    assert isinstance(value, TYPES[schema["type"]]), (value, schema["type"])
    assert value in schema.get("enum", [value]), value
    if isinstance(value, dict):
        for name, field in value.items():
            check(field, schema["properties"][name])
    if isinstance(value, list):
        for item in value:
            check(item, schema["items"])


default_url, path, *replies = sys.argv[1:]
assert default_url == api["rootUrl"] + api["version"]
assert re.fullmatch("/" + re.sub(r"\{\w+\}", "[^/]+", get["flatPath"]), path), path
assert "https://www.googleapis.com/auth/cloud-platform" in get["scopes"]
for reply in replies:
    check(json.loads(reply), get["response"])
print(f"{len(replies)} replies fit")
