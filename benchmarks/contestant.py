"""One side of labelling.py, in a process of its own. It runs in the peer's environment too.

contestant.py BACKEND MODEL DEVICE                  answer requests on standard input
contestant.py BACKEND MODEL DEVICE IN OUT BATCH     label one Parquet file, as a user's script would
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

os.environ |= {"CI": "true", "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}  # CI turns off OpenVINO's telemetry.

import numpy as np
import psutil


def autorel(workdir, device):
    from autorel import Annotator
    from autorel.inference.cache import Cache

    annotator = Annotator.load(workdir, device=device)
    places = {grade: place for place, grade in enumerate(annotator.grades)}

    def label(queries, titles, _):
        return [places[grade] for grade in annotator.annotate(queries, titles)["grade"].to_pylist()]

    def forget():
        """A pair that comes again must be scored again."""
        labeller = annotator.current().labeller
        labeller._caches = {stage: Cache(labeller.width, cache.capacity) for stage, cache in labeller._caches.items()}

    return label, "", forget


def export(backend, model, folder):
    """The peer's own way to each of its back ends."""
    import sentence_transformers as st

    encoder = st.CrossEncoder(model, backend=backend.split("-")[0], device="cpu")
    encoder.save_pretrained(str(partial := folder.with_suffix(".partial")))
    if backend == "onnx-int8":
        flags = Path("/proc/cpuinfo").read_text()
        kind = "avx512_vnni" if "avx512_vnni" in flags else "avx2" if "avx2" in flags else "arm64"
        st.export_dynamic_quantized_onnx_model(encoder, kind, str(partial), file_suffix="int8")
    elif backend == "openvino-int8":
        sample = {"dataset_name": str(folder.parent / "sample"), "dataset_config_name": "default"}
        options = {**sample, "dataset_split": "train", "column_name": "text", "file_suffix": "int8"}
        st.export_static_quantized_openvino_model(encoder, None, str(partial), **options)
    shutil.move(partial, folder)


def peer(backend, model, device):
    import sentence_transformers as st
    import torch

    kind, _, precision = backend.partition("-")
    options = {"dtype": {"": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)}
    if kind != "torch":
        folder = Path(model).with_name(backend)
        if not folder.exists():  # Then start afresh, so that exporting does not count as memory used.
            export(backend, model, folder)
            sys.exit(75)
        name = "onnx/model_int8.onnx" if kind == "onnx" else "openvino/openvino_model_int8.xml"
        model, options = str(folder), {"file_name": name} if precision else {}
    encoder = st.CrossEncoder(model, backend=kind, device=device.replace("gpu", "cuda"), model_kwargs=options)

    def label(queries, titles, batch_size):
        return encoder.predict(list(zip(queries, titles, strict=True)), batch_size=batch_size).argmax(1).tolist()

    return label, st.__version__, lambda: None


def peak_megabytes():
    status = Path("/proc/self/status")
    if not status.exists():
        return psutil.Process().memory_info().rss / 2**20
    return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024


def main(backend, model, device, *job):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever the libraries print must not pass for a reply.
    label, version, forget = autorel(model, device) if backend == "autorel" else peer(backend, model, device)
    if job:
        import pyarrow.parquet as pq

        table = pq.read_table(job[0])
        grades = label(table["query"].to_pylist(), table["title"].to_pylist(), int(job[2]))
        pq.write_table(table.append_column("grade", [np.array(grades)]), job[1])
        return
    print(json.dumps(version), file=replies)
    for line in sys.stdin:
        forget()
        request, began = json.loads(line), time.perf_counter()
        grades = label(*request)
        print(json.dumps([time.perf_counter() - began, grades, peak_megabytes()]), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
