"""Calls a server with Triton's own client, and prints what it says as JSON.

Its arguments are HOST:PORT, an .npy file of images, and a picture file.
"""

import json
import sys
from pathlib import Path

import numpy as np
from tritonclient import http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

if __name__ == "__main__":
    client = http.InferenceServerClient(sys.argv[1], network_timeout=300)
    images, headers = np.load(sys.argv[2]), {"Authorization": "Bearer open-sesame"}
    metadata = client.get_model_metadata("model", headers=headers)
    names = [each["name"] for each in metadata["outputs"]]

    def infer(array, binary=True, **options):
        given = http.InferInput("image", array.shape, np_to_triton_dtype(array.dtype))
        given.set_data_from_numpy(array, binary)
        try:
            result = client.infer("model", [given], **{"headers": dict(headers), **options})
        except InferenceServerException as error:
            return f"{error.status()}: {error.message()}"
        return {name: result.as_numpy(name).tolist() for name in names}

    mixed = [http.InferRequestedOutput(name, place % 2 == 0) for place, name in enumerate(names)]
    said = {
        "healthy": [
            client.is_server_live(),
            client.is_server_ready(),
            client.is_model_ready("model"),
        ],
        "server": client.get_server_metadata(headers)["name"],
        "shape": metadata["inputs"][0]["shape"],
        "binary": infer(images),
        "json": infer(images, binary=False, outputs=mixed, model_version="1"),
        "gzip": infer(images, request_compression_algorithm="gzip"),
        "file": infer(np.array([Path(sys.argv[3]).read_bytes()], object)),
        "wrong shape": infer(images[..., :5]),
        "no token": infer(images, headers={}),
    }
    print(json.dumps(said, default=bytes.decode))
