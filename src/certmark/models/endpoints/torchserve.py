"""TorchServe's inference API: one picture file in, and whatever the model's handler returns out."""

import re

from certmark.models.endpoints.plain_http import PlainHttp


class TorchServe(PlainHttp):
    title = "TorchServe"
    usual_forms = "body", "multipart:data"
    bare_answers = True

    @staticmethod
    def recognises(path: str) -> bool:
        return re.search(r"/predictions/[^/]+(/[^/]+)?/?$", path) is not None
