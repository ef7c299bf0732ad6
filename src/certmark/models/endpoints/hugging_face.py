"""Hugging Face's image classification task: one picture file in, the best few labels out."""

from typing import ClassVar

from certmark.models.endpoints.plain_http import PlainHttp


class HuggingFace(PlainHttp):
    title = "Hugging Face"
    advice = "if it is not Hugging Face's kind of API, see --protocol http and --send"
    usual_forms = "body", "json:inputs"
    # An answer from a cache would hide a changed model from the canaries.
    headers: ClassVar = {**PlainHttp.headers, "x-use-cache": "false"}

    @staticmethod
    def recognises(path: str) -> bool:
        return True
