"""Clients that jobcache is timed beside. Each downloads into the current directory."""

import http.client
import os
import sys
import threading
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

MIB = 1 << 20


def plain(url: str, size: str, connections: str) -> None:
    """Asks for ranges of 8 MiB on many threads, and writes each to its place."""
    target = urllib.parse.urlsplit(url)
    out = os.open("data", os.O_WRONLY | os.O_CREAT)

    def get(offset: int) -> None:
        connection = http.client.HTTPConnection(target.netloc)
        connection.request("GET", target.path, headers={"Range": f"bytes={offset}-{offset + 8 * MIB - 1}"})
        response = connection.getresponse()
        assert response.status == 206, response.status
        while block := response.read(MIB):
            offset += os.pwrite(out, block, offset)

    with ThreadPoolExecutor(int(connections)) as pool:
        list(pool.map(get, range(0, int(size), 8 * MIB)))


def crt(bucket: str, prefix: str, connections: str, part_mib: str) -> None:
    """Gets all objects below a prefix with AWS's CRT client. boto3 lists them."""
    import awscrt.auth
    import awscrt.http
    import awscrt.s3
    import boto3

    endpoint = os.environ["AWS_ENDPOINT_URL"]
    keys = awscrt.auth.AwsCredentialsProvider.new_static(os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"])
    client = awscrt.s3.S3Client(
        region="us-east-1",
        tls_mode=awscrt.s3.S3RequestTlsMode.DISABLED,
        signing_config=awscrt.s3.create_default_s3_signing_config(region="us-east-1", credential_provider=keys),
        part_size=int(part_mib) * MIB,
        throughput_target_gbps=int(connections) * 0.4,  # It opens a connection for each 0.4 Gbit/s.
        memory_limit=2048 * MIB,
    )
    host = [("Host", urllib.parse.urlsplit(endpoint).netloc)]
    requests = []
    # Each request has its file open from the start.
    open_files = threading.Semaphore(512)
    for page in boto3.client("s3").get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        for listed in page.get("Contents", []):
            get = awscrt.http.HttpRequest("GET", f"/{bucket}/{listed['Key']}", awscrt.http.HttpHeaders(host))
            kind, name = awscrt.s3.S3RequestType.GET_OBJECT, os.path.basename(listed["Key"])
            open_files.acquire()
            request = client.make_request(type=kind, request=get, recv_filepath=name)
            requests.append(request.finished_future)
            request.finished_future.add_done_callback(lambda _: open_files.release())
    for request in requests:
        request.result()


def gcs(endpoint: str, workers: str) -> None:
    """Gets gs://bench/model.bin with Google's client, which verifies its CRC32C."""
    os.environ["STORAGE_EMULATOR_HOST"] = endpoint
    from google.cloud import storage
    from google.cloud.storage import transfer_manager

    blob = storage.Client.create_anonymous_client().bucket("bench").blob("model.bin")
    if workers == "1":
        blob.download_to_filename("data")
    else:
        transfer_manager.download_chunks_concurrently(blob, "data", max_workers=int(workers), worker_type=transfer_manager.THREAD)


def azure(connection_string: str, ca: str, threads: str) -> None:
    """Gets az://bench/model.bin with Microsoft's client, which verifies no checksum."""
    from azure.storage.blob import BlobClient

    with open("ca.crt", "w") as pem:
        pem.write(ca)
    blob = BlobClient.from_connection_string(connection_string, "bench", "model.bin", connection_verify="ca.crt")
    with open("data", "wb") as out:
        blob.download_blob(max_concurrency=int(threads)).readinto(out)


if __name__ == "__main__":
    {"plain": plain, "crt": crt, "gcs": gcs, "azure": azure}[sys.argv[1]](*sys.argv[2:])
