"""sentence-transformers' CrossEncoder behind FastAPI and uvicorn, for service.py. It runs in the peer's environment.

service_peer.py BACKEND MODEL

/plain/SIZE predicts one request at a time, with that batch size. /shared/SIZE also joins the requests that wait.
"""

import asyncio
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import uvicorn
from contestant import peer
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

SHARED_PAIRS = 512
label, *_ = peer(*sys.argv[1:], "cpu")
app, model_thread, waiting = FastAPI(), ThreadPoolExecutor(1), []


def predict(pairs, size):
    return label([pair["query"] for pair in pairs], [pair["title"] for pair in pairs], size)


def predict_waiting(own, size):
    batch = []
    while "grades" not in own and waiting and sum(len(job["pairs"]) for job in batch) < SHARED_PAIRS:
        batch.append(waiting.pop(0))
    grades = iter(predict([pair for job in batch for pair in job["pairs"]], size) if batch else ())
    for job in batch:
        job["grades"] = [next(grades) for _ in job["pairs"]]
    return own["grades"]


@app.post("/{way}/{size}")
async def grade(way: str, size: int, request: Request):
    job, loop = await request.json(), asyncio.get_running_loop()
    if way == "shared":
        waiting.append(job)
        grades = await loop.run_in_executor(model_thread, predict_waiting, job, size)
    else:
        grades = await loop.run_in_executor(model_thread, predict, job["pairs"], size)
    return JSONResponse({"results": [{"grade": grade} for grade in grades]})


listener = socket.create_server(("127.0.0.1", 0))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
print(f"Listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=600)).run([listener])
