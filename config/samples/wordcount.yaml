apiVersion: jobcache.dev/v1alpha1
kind: JobCache
metadata:
  name: wordcount
spec:
  files:
    - uri: https://example.org/data/stopwords.txt
  archives:
    - uri: https://example.org/envs/python.tar.gz#env
---
apiVersion: batch/v1
kind: Job
metadata:
  name: wordcount
spec:
  template:
    metadata:
      labels:
        jobcache.dev/use: wordcount
    spec:
      restartPolicy: Never
      containers:
        - name: task
          image: debian
          command: [/jobcache/env/bin/python, -c, "print(len(open('/jobcache/stopwords.txt').read().split()))"]
