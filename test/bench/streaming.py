"""The programs that the streaming benchmarks run in pods. Each prints its answer, and then the machine's uptime."""

import json
import os
import random
import sys
import time
import zlib

DATA = "/jobcache/data"
GPT2 = "openai-community/gpt2"


def in_order(wait: str = "0") -> int:
    time.sleep(float(wait))
    buffer, check = bytearray(1 << 20), 0
    with open(DATA, "rb", buffering=0) as file:
        while file.readinto(buffer):
            check = zlib.crc32(buffer[:64], check)
    return check


def at_random(count: str, size: str) -> int:
    """Reads count different blocks."""
    fd, block, check = os.open(DATA, os.O_RDONLY), int(size), 0
    for number in random.Random(7).sample(range(os.fstat(fd).st_size // block), int(count)):
        check = zlib.crc32(os.pread(fd, block, number * block)[:64], check)
    return check


def answer(s3_prefix: str = "") -> int:
    """Loads GPT-2 by its id, or from S3 with Run:ai's streamer, and returns the next token of a prompt."""
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    if s3_prefix:
        from runai_model_streamer import SafetensorsStreamer, pull_files

        pull_files(s3_prefix, "/tmp/model", allow_pattern=["*.json"])
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(s3_prefix + "model.safetensors")
            weights = {name: tensor.clone() for name, tensor in streamer.get_tensors()}
        with open("/tmp/model/config.json") as config:
            model = GPT2LMHeadModel.from_pretrained(None, config=GPT2Config(**json.load(config)), state_dict=weights)
    else:
        model = GPT2LMHeadModel.from_pretrained(GPT2)
    prompt = AutoTokenizer.from_pretrained("/tmp/model" if s3_prefix else GPT2)("One, two, three,", return_tensors="pt")
    return int(model(**prompt).logits[0, -1].argmax())


print("answer", globals()[sys.argv[1]](*sys.argv[2:]), open("/proc/uptime").read(), flush=True)
