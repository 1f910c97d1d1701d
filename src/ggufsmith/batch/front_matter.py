"""A card's front matter, in the form that the Hub accepts."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_LANGUAGE_CODE = re.compile(r"[a-z]{2,3}|code|multilingual")
_LANGUAGE_WITH_REGION = re.compile(r"([a-z]{2,3})([-_]\w+)+")


def one_line(text: str) -> str:
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def _single_or_list(items: list[str]) -> str | list[str]:
    return items[0] if len(items) == 1 else items


def _license_fields(stated: Mapping[str, str]) -> dict[str, object]:
    """A GGUF joins several licences with commas, where the Hub wants a list of lower-case ids."""
    fields: dict[str, object] = {}
    names = [one_line(name).lower() for name in stated.get("license", "").split(",")]
    if ids := [name for name in dict.fromkeys(names) if name]:
        fields["license"] = _single_or_list(ids)
    if name := re.sub(r"[^a-z0-9.]+", "-", stated.get("license_name", "").lower()).strip("-"):
        fields["license_name"] = name
    if link := one_line(stated.get("license_link", "")):
        fields["license_link"] = link
    return fields


def _language_codes(languages: Sequence[str]) -> list[str]:
    """The Hub takes lower-case ISO 639 codes, and refuses both `zh-CN` and `English`."""
    codes = []
    for language in map(str.lower, languages):
        if regional := _LANGUAGE_WITH_REGION.fullmatch(language):
            codes.append(regional[1])
        elif _LANGUAGE_CODE.fullmatch(language):
            codes.append(language)
    return list(dict.fromkeys(codes))


def front_matter(report: Mapping[str, Any]) -> str:
    """The YAML block that opens a card. It needs no figure, so the Hub can check it before any work."""
    import yaml

    fields = _license_fields(report["license"])
    if report["commit"]:
        fields["base_model"] = report["source_repo"]
        fields["base_model_relation"] = "quantized"
    elif bases := [one_line(base) for base in report["base_models"]]:
        fields["base_model"] = _single_or_list(bases)
        fields["base_model_relation"] = "merge" if len(bases) > 1 else "finetune"
    if languages := _language_codes(report["languages"]):
        fields["language"] = languages
    fields["pipeline_tag"] = report["task"]
    tags = ["gguf", "ggufsmith", *(["imatrix"] if report["imatrix"] else []), *map(one_line, report["tags"])]
    fields["tags"] = [*dict.fromkeys(tags)]
    return f"---\n{yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=1 << 30)}---"
