"""Agents on the standard library alone, whose process starts in a moment."""

import asyncio
import json
import os
import subprocess
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def score_of(reply):
    return sum(map(ord, reply)) % 101 / 100


def user(text):
    return {"role": "user", "content": text}


def post(url, key, body):
    request = urllib.request.Request(url, body, {"Authorization": f"Bearer {key}"})
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def asker(base_url, api_key):
    def ask(*messages, **options):
        body = json.dumps({"messages": messages, **options}).encode()
        status, answer = post(f"{base_url}/chat/completions", api_key, body)
        assert status == 200, answer
        return answer["choices"][0]["message"]

    return ask


def appends(row, base_url, api_key):
    ask, messages = asker(base_url, api_key), [user(row["prompt"])]
    for _ in range(3):
        messages += [ask(*messages), user("more")]
    return score_of(messages[-2]["content"])


def summarises(row, base_url, api_key):
    ask, prompt = asker(base_url, api_key), user(row["prompt"])
    summary = ask(prompt, ask(prompt), user("sum up"))["content"]
    return score_of(ask(user(f"so far: {summary}"))["content"])


def branches(row, base_url, api_key):
    ask, prompt = asker(base_url, api_key), user(row["prompt"])
    trunk = [prompt, ask(prompt)]
    ask(*trunk, user("left"))
    return score_of(ask(*trunk, user("right"))["content"])


def races(row, base_url, api_key):
    """Its branches, like its episodes, arrive in another order in each run."""

    def branch(side, limit):
        time.sleep(os.urandom(1)[0] / 3000)
        return asker(base_url, api_key)(user(f"{row['prompt']} {side}"), max_tokens=limit)

    with ThreadPoolExecutor() as threads:
        replies = threads.map(branch, ("left", "left", "right", "right"), (None, 3, None, None))
        return score_of("".join(reply["content"] for reply in replies))


def does_as_told(row, base_url, api_key):
    ask, told = asker(base_url, api_key), row["prompt"]
    while told == "garbles":
        post(f"{base_url}/chat/completions", api_key, b"{}")
        time.sleep(0.1)
    if told == "silent":
        post(f"{base_url}/responses", api_key, b"{}")
        return 1.0
    ask(user(told))
    if told in ("raises", "hangs"):
        child = subprocess.Popen(["sleep", "600"])
        Path(row["folder"], str(child.pid)).touch()
        assert told == "hangs", "It went wrong."
        child.wait()
    while told == "waits" and not Path(row["file"]).exists():
        time.sleep(0.01)
    while told == "loops":
        ask(user(told))
    while told == "insists":
        post(
            f"{base_url}/chat/completions", api_key, json.dumps({"messages": [user("a")]}).encode()
        )
    if told == "crashes":
        os._exit(3)
    return row.get("returns")


async def fails_and_leaves(row):
    Path(row["file"]).write_text(str(os.getpid()))
    await asyncio.to_thread(time.sleep, 0)
    if row["prompt"] == "thread":
        threading.Thread(target=time.sleep, args=[600]).start()
    if row["prompt"] == "task":
        row["task"] = asyncio.create_task(asyncio.sleep(600))
    if row["prompt"] == "orphan":
        subprocess.run("sleep 600 &", shell=True, check=True)
