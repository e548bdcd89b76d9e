"""Adds up squares with pandas on the executors, and says which Python did it."""

import sys

from pyspark.sql import SparkSession


def total(numbers):
    import pandas

    yield int((pandas.Series(list(numbers)) ** 2).sum()), sys.executable


with SparkSession.builder.appName("totals").getOrCreate() as spark:
    totals, pythons = zip(*spark.sparkContext.range(1000, numSlices=8).mapPartitions(total).collect())
    print("total:", sum(totals))
    print("driver:", sys.executable)
    print("executors:", *sorted(set(pythons)))
