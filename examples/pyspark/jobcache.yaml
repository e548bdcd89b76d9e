apiVersion: jobcache.dev/v1alpha1
kind: JobCache
metadata:
  name: pyspark
spec:
  baseURI: https://files.example.org/
  files:
    - uri: totals.py
  archives:
    - uri: pyspark-env.tar.gz#env
